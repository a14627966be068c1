"""The agent's own code: zipapps in files that have no name, and so leave nothing behind."""

from __future__ import annotations

import os
import sys

from inferfleet.agent.wire import Payload
from inferfleet.probe.layout import Layout

# The newest zipapp that this process has been given, as /proc/self/fd/N.
location = __file__.rsplit("/", 3)[0]


def put_code(layout: Layout, payload: Payload) -> None:
    """Take the whole zipapp, after one that could do little but survey."""
    # Imported here so that a survey does not pay for it.
    import tempfile

    global location
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.writelines(payload.blocks(payload.remaining))
        location = f"/proc/self/fd/{os.dup(file.fileno())}"
    for package in ("agent", "probe"):
        sys.modules[f"inferfleet.{package}"].__path__.append(f"{location}/inferfleet/{package}")
