"""Writes and reads a run's folder on the controller."""
