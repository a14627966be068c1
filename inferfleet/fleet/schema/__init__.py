"""The keys of the fleet file, as pydantic models."""
