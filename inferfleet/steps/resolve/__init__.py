"""Resolves the fleet file to exact files and releases."""
