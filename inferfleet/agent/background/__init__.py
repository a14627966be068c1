"""Detached jobs, which outlive a dropped connection."""
