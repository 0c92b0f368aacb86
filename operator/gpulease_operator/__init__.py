"""The operator: grants reservations, keeps leases current, evicts and sweeps."""
