"""The load client: sends many requests in stages, and samples the host meanwhile."""
