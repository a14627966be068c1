"""Samples the host and its engines during a benchmark."""
