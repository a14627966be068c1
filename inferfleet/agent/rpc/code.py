"""The agent's own code: zipapps in files that have no name, and so leave nothing behind."""

from __future__ import annotations

import os
import re
import sys

from inferfleet.agent.rpc.wire import Payload
from inferfleet.probe.layout import Layout

# Those that this process has been given, each as /proc/self/fd/N. The last is the most complete.
descriptors = [int(number) for number in re.findall(r"^/proc/self/fd/(\d+)/", __file__)]


def put_code(layout: Layout, payload: Payload) -> None:
    """Take the whole zipapp, after one that could do little but survey."""
    # Imported here so that a survey does not pay for it.
    import tempfile

    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        file.writelines(payload.blocks(payload.remaining))
        descriptors.append(os.dup(file.fileno()))
    for name, module in list(sys.modules.items()):
        if name.startswith("inferfleet.") and hasattr(module, "__path__"):
            module.__path__.insert(0, f"{location()}/{name.replace('.', '/')}")


def content() -> bytes:
    with open(location(), "rb") as file:
        return file.read()


def location() -> str:
    return f"/proc/self/fd/{descriptors[-1]}"
