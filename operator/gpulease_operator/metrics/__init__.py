"""What the operator exports to Prometheus."""
