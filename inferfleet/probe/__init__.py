"""Runs on the hosts and only observes: survey, readiness, checks, warm-up and load.

It needs Python 3.9 and the standard library, and imports nothing from the rest of inferfleet.
"""
