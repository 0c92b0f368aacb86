"""`why`: the state of a pod or a lease, the figures behind it, and what would change it."""
