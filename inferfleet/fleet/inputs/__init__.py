"""Reads the prompt files of batches, benchmarks and quality gates."""
