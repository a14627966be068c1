"""Figures across hosts, and comparisons between runs."""
