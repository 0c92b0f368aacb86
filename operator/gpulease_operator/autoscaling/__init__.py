"""Asking an autoscaler for nodes, and keeping those that are in use."""
