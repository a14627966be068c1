"""Refuses what cannot work, before any host is changed."""
