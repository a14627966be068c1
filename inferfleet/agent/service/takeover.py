"""Runs the user's commands that stop a server of their own, and start it again."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host import lock
from inferfleet.agent.host.proxy import WITHOUT_PROXY
from inferfleet.agent.host.system import write_json
from inferfleet.probe.files import read_text
from inferfleet.probe.host.ports import listening_ports
from inferfleet.probe.layout import OPEN, Layout, ServiceFolder
from inferfleet.probe.service.checkpoints import RECORD, read_checkpoint

STOP_SECONDS = 600
# A command that is still going by then is taken to be the server itself.
START_SECONDS = 5
SHOWN_CHARACTERS = 1000


def replace(layout: Layout, name: str, command: str, ports: list[int]) -> str:
    """Return what the command said, if it failed. Only free cards and ports prove anything."""
    service = layout.service(name)
    record = read_checkpoint(service, OPEN)
    # The command may have ended this agent too, and would do so each time.
    if record.get("replaced_in") == lock.claim["run"]:
        return ""
    had = record.get("replaced_ports") or sorted({*ports} & {*listening_ports()})
    noted = {"replaced_in": lock.claim["run"], "replaced_ports": had}
    write_json(service.checkpoint(OPEN) / RECORD, {**record, **noted})
    # Out of the way of `killall python3` and `pkill -f python`.
    with suppress(OSError):
        Path("/proc/self/comm").write_text("inferfleet")
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        return _run(service, "replaces", command, STOP_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, before)


def restore(layout: Layout, name: str, command: str) -> str:
    """Return what the command said, if it failed."""
    service = layout.service(name)
    record = read_checkpoint(service, OPEN)
    ports = record.get("replaced_ports")
    # Two of the user's servers would fight over the cards.
    if record.get("restored_in") == lock.claim["run"] or (ports and are_listening(layout, ports)):
        return ""
    write_json(service.checkpoint(OPEN) / RECORD, {**record, "restored_in": lock.claim["run"]})
    return _run(service, "restores", command, START_SECONDS)


def are_listening(layout: Layout, ports: list[int]) -> bool:
    return {*ports} <= {*listening_ports()}


def _run(service: ServiceFolder, key: str, command: str, seconds: float) -> str:
    log = service.path / f"{key}.log"
    with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as output:
        # Not among the arguments, where `pkill -f` would find its own pattern.
        process = subprocess.Popen(
            ["sh", "-c", 'eval "$INFERFLEET_COMMAND"'],
            env={**WITHOUT_PROXY, "INFERFLEET_COMMAND": command},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    if not process.returncode:
        return ""
    said = read_text(log).strip()[-SHOWN_CHARACTERS:]
    return f"rollout.{key} exited with status {process.returncode}. {said}".strip()
