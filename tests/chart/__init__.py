"""The chart as text. tests/integration applies it to an API server, and e2e/ installs it on a node."""
