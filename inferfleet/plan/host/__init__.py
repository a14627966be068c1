"""A host's survey, and its driver, GPUs and owners."""
