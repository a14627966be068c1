"""A gateway's routing and its HAProxy configuration."""
