"""Requests that wait: their turns in the queue, and the nominations that keep room for them."""
