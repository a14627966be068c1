"""Turns the records of requests into figures."""
