"""The controller's end of the connection to an agent or a worker."""
