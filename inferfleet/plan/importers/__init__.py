"""Turns what a user runs today into a fleet file. Nothing here runs any of it."""
