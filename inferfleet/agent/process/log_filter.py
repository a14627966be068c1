"""Puts probe/masking.py between an engine that has secrets and its log.

It is no part of a release, so it guards old releases too, and a change to it restarts nothing.
"""

from __future__ import annotations

import inspect
import shutil
import sys

from inferfleet.agent.host.system import write_file
from inferfleet.probe import masking
from inferfleet.probe.commands import SYSTEM_PATH
from inferfleet.probe.layout import ServiceFolder


def install(service: ServiceFolder) -> list[str]:
    """Returns the words to put before the command that starts a replica."""
    if not service.secrets():
        return []
    script = service.path / "masking.py"
    write_file(script, inspect.getsource(masking).encode())
    # Root's own Python may lie where the engine's account cannot read.
    python = service.layout.supervisor == "systemd" and shutil.which("python3", path=SYSTEM_PATH)
    return [python or sys.executable, "-I", "-S", str(script), str(service.secrets_file)]
