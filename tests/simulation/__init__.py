"""The real extender, operator and node agent on virtual time, under seeded faults. See tests/README.md."""
