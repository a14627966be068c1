"""The HTTP client: one request to an engine, and its reply."""
