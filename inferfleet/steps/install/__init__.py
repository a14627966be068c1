"""Delivers runtimes, models and releases to the hosts."""
