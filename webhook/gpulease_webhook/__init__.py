"""Admission of pods, reservations and renewals."""
