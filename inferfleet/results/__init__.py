"""A run's folder on the controller, and the summary that ends a run."""
