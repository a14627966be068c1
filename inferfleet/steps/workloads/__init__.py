"""The steps of `batch`, `bench` and `tune`."""
