"""Turns a file's bytes into plain data that remembers its lines."""
