"""pyinfra playbooks that take hosts from a bare OS to a warmed, measured LLM endpoint."""
