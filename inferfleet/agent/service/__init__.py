"""Changes to a service or its gateway: switch, drain, revert, remove."""
