"""API access as plain JSON: the client, the watch cache and compare-and-swap."""
