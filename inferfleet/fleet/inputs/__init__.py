"""Reads the prompt files of batches and benchmarks."""
