"""The tasks that a controller has a host run against a service."""
