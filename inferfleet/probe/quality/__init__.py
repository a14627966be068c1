"""Asks an engine questions, and judges its answers."""
