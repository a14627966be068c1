"""Reads the host's GPUs, and confines a replica to its Gaudi cards."""
