"""Gets runtimes and models onto the controller, ready to be sent to hosts."""
