"""Starts and stops replicas, under systemd or supervisord."""
