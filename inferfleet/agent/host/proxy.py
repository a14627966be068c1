"""Sends the agent's downloads, and those of the programs that it runs, through a proxy."""

from __future__ import annotations

import os
from collections.abc import Mapping

from inferfleet.probe.layout import Layout

# For the user's own commands, which have no business with the proxy's password. And for running a
# container: Podman would pass the password in, and write it to disk.
WITHOUT_PROXY = dict(os.environ)


def use_proxy(layout: Layout, variables: Mapping[str, str]) -> None:
    """In both letter cases, as programs differ in which they prefer."""
    os.environ.update({**variables, **{name.upper(): value for name, value in variables.items()}})
