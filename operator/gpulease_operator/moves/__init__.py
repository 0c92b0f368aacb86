"""Moving pods: each is evicted only once room is kept for its replacement."""
