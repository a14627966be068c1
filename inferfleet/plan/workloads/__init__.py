"""Plans for `batch`, `bench` and `tune`."""
