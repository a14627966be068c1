"""Reads the host: its system, packages, ports and disks."""
