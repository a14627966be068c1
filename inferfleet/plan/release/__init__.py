"""Renders a release, and compares it with what a host runs."""
