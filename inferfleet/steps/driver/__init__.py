"""Installs and changes GPU drivers."""
