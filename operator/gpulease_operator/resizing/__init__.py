"""Changing the size of a grant. A wake gets its room back in the same way."""
