"""The runtime and the model files that a service needs."""
