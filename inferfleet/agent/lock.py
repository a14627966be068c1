"""One deploy at a time on a host. The kernel drops the lock when its agent ends."""

from __future__ import annotations

import fcntl
import json
import os

from inferfleet.agent.system import kill, wait_for
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout, read_json

# Long enough for the agent of a controller that was just killed to notice.
GRACE_SECONDS = 4


def lock(layout: Layout, run: str, operator: str) -> None:
    layout.root.mkdir(parents=True, exist_ok=True)
    path = layout.root / "lock"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)

    def take() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    # After a dropped link this run's earlier agent may still be waiting on its dead connection.
    if not take() and (holder := read_json(path)).get("run") == run:
        kill([holder["pid"]])
    if not wait_for(take, GRACE_SECONDS):
        os.close(descriptor)
        who = read_json(path).get("operator", "someone")
        raise Failure(f"{who} is deploying to this host. Run again when that has ended.")
    os.ftruncate(descriptor, 0)
    os.write(
        descriptor, json.dumps({"run": run, "operator": operator, "pid": os.getpid()}).encode()
    )
