"""Adds to the host's history."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone

from inferfleet.agent.host import lock
from inferfleet.agent.host.system import write_file
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.history import read_history

MAX_ENTRIES = 2000


def read_clock(layout: Layout) -> float:
    return time.time()


def note(
    layout: Layout,
    name: str,
    event: str,
    release: str | None = None,
    detail: str | None = None,
    about: dict[str, str | None] | None = None,
) -> None:
    """`about` has the engine's version, the git commit and the operator's message."""
    who = {key: lock.claim.get(key) for key in ("operator", "run")}
    entry = {**who, "service": name, "event": event, "release": release, "detail": detail}
    entry.update(about or {})
    with _alone(layout):
        entries = read_history(layout)
        # A request is sent again after a lost connection.
        if not entries or entry.items() - entries[-1].items():
            now = datetime.now(timezone.utc).isoformat(timespec="seconds")
            kept = [*entries[1 - MAX_ENTRIES :], {"time": now, **entry}]
            lines = "".join(json.dumps(one) + "\n" for one in kept)
            write_file(layout.history_file, lines.encode())


@contextmanager
def _alone(layout: Layout) -> Iterator[None]:
    """The watchdog writes here too, without the deploy lock."""
    descriptor = os.open(layout.root, os.O_RDONLY)
    try:
        # NFS locks no folder.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
