"""Hooks into pyinfra: its inventory, its connections and its exit."""
