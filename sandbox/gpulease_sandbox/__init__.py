"""A local cluster with a real control plane and simulated GPU nodes."""
