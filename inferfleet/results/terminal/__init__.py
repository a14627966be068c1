"""What a run prints: its table, and the reports of `check` and `status`."""
