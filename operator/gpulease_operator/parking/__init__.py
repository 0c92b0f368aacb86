"""Parking a pod instead of evicting it, and waking it."""
