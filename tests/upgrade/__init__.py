"""What the release stored and was given, against this build."""
