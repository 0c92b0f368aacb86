"""What all leases share, whether they stand for a pod, a reservation or a gang."""
