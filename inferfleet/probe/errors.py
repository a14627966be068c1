class Failure(Exception):
    """Something went wrong, and the message tells the operator what and how to fix it."""
