"""Reads a service: its processes, logs, checkpoints and gateway."""
