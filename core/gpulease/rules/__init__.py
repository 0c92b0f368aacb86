"""The decisions, each in one place, as pure functions of the model: no I/O and no clock."""
