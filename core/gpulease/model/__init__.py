"""What things are, and how they are stored. No I/O, no clock, and no scheduling decisions: those are in `rules`."""
