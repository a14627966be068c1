"""pyinfra playbooks that take hosts from a bare OS to a warmed, measured LLM endpoint."""

from inferfleet import _compat

_compat.install()
