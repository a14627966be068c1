"""The zipapp's entry point."""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib import import_module
from typing import Any

from inferfleet.agent.rpc import wire
from inferfleet.agent.rpc.registry import CONCURRENT, MODULES, USE_RESERVE
from inferfleet.probe.commands import SYSTEM_PATH
from inferfleet.probe.layout import Layout

# What it can be started for, beside answering a controller.
_PROGRAMS = {
    "keep": "agent.service.tune_lease",
    "watch": "agent.watchdog.daemon",
    "boot": "agent.watchdog.daemon",
    "verify": "agent.watchdog.verification",
}


def main() -> None:
    layout = Layout.detect()
    # The engine's account must be able to read what is installed, whatever root's umask is.
    os.umask(0o022)
    os.chdir("/")
    if layout.supervisor == "systemd":
        os.environ["PATH"] = f"{os.environ.get('PATH', SYSTEM_PATH)}:{SYSTEM_PATH}"
    if sys.argv[1:]:
        function, *arguments = sys.argv[1:]
        getattr(import_module(f"inferfleet.{_PROGRAMS[function]}"), function)(layout, *arguments)
    else:
        wire.serve(
            {v: partial(_call, module, v, layout) for v, module in MODULES.items()}, CONCURRENT
        )
    # All is written, and taking Python apart would be a tenth of a survey's time.
    os._exit(0)


def _call(module: str, request: str, layout: Layout, /, **arguments: Any) -> Any:
    if request in USE_RESERVE:
        _call("agent.host.reserve", "release_room", layout)
    with wire.no_fork:
        function = getattr(import_module(f"inferfleet.{module}"), request)
    return function(layout, **arguments)
