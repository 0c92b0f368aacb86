"""The lease that a user makes to hold room."""
