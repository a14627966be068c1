"""The load client: sends many requests, in stages."""
