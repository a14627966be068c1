"""Runs on the hosts and makes the changes that steps ask for.

It travels with the probe as one zipapp, is never installed, and lives as long as its connection.
It needs Python 3.9 and the standard library, and imports nothing but the probe.
"""
