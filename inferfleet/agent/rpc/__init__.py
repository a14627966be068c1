"""Receives the controller's requests, and finds their handlers."""
