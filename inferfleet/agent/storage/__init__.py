"""Stores runtimes, models, images and releases."""
