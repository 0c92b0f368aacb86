"""Keeping quotas and teams in step with the grants."""
