"""The node's part: inventory, the start gate and release."""
