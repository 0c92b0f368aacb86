"""The grant protocol, for pods and reservations alike. docs/architecture.md gives the steps and why they are safe."""
