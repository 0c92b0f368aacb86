"""The lease that records a pod's request."""
