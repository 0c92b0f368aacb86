"""The gpulease command, also installed as kubectl-gpulease."""
