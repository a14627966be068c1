"""One deploy at a time on a host. The kernel drops the lock when its agent ends.

A silent connection ends no agent. So the lock file's time says when its controller was last
heard, and whoever finds that too long ago may take the lock.
"""

from __future__ import annotations

import fcntl
import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.agent.host.system import kill, wait_for
from inferfleet.agent.rpc import wire
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_json
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.history import deploying

# Long enough for the agent of a controller that was just killed to notice.
GRACE_SECONDS = 4
LEASE_SECONDS = 30
# For such an agent to finish the change that it has begun.
FINISH_SECONDS = 900

OVERTAKEN = "someone else has deployed here since the survey. Run again."

# Who holds the lock through this agent.
claim: dict[str, Any] = {}


def lock(layout: Layout, run: str, operator: str, resumes: bool = False) -> None:
    """`resumes` says that this run had the lock until its connection dropped."""
    layout.root.mkdir(parents=True, exist_ok=True)
    path, began = layout.lock_file, time.time()
    last_run = read_json(path).get("run", run)
    if resumes and last_run != run:
        raise Failure(OVERTAKEN)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)

    def take() -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def is_decided() -> bool:
        return take() or wire.hung_up.is_set() or _is_in_use(path, run, began)

    wait_for(is_decided, FINISH_SECONDS)
    if not take():
        os.close(descriptor)
        holder = read_json(path)
        since = f" since {holder['since']}" if "since" in holder else ""
        who = holder.get("operator", "someone")
        raise Failure(f"{who} is deploying to this host{since}. Run again when that has ended.")
    since = time.strftime("%H:%M UTC", time.gmtime())
    claim.update(run=run, operator=operator, pid=os.getpid(), since=since)
    _write(descriptor, claim)
    # Or, after a power cut, this run would find an earlier one's name here and give up.
    os.fsync(descriptor)
    threading.Thread(target=_keep, args=(descriptor,), daemon=True).start()


def is_held_by(layout: Layout, run: str) -> bool:
    holder = read_json(layout.lock_file)
    if holder.get("run") != run or holder.get("abandoned"):
        return False
    return time.time() - layout.lock_file.stat().st_mtime <= LEASE_SECONDS


def is_deploying(layout: Layout) -> bool:
    """The holder of a lock may have lost its controller long ago."""
    return bool(deploying(layout)) and is_held_by(
        layout, read_json(layout.lock_file).get("run", "")
    )


def _is_in_use(path: Path, run: str, began: float) -> bool:
    """False while that is uncertain. A holder that has lost its controller is ended."""
    holder, heard, now = read_json(path), path.stat().st_mtime, time.time()
    has_lease = "since" in holder and not holder.get("abandoned")
    # This run's earlier agent may still be waiting on a dead connection.
    if holder.get("run") == run or (has_lease and now - heard > LEASE_SECONDS):
        kill(filter(lambda pid: _has_open(pid, path), [holder["pid"]]))
        return False
    if holder.get("abandoned"):
        return False
    return heard > began if has_lease else now > began + GRACE_SECONDS


def _has_open(pid: int, path: Path) -> bool:
    """The pid on file may be from before a reboot."""
    if pid == os.getpid():
        return False
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if link.samefile(path):
                return True
    return False


def _keep(descriptor: int) -> None:
    while not wire.hung_up.wait(0.25):
        os.utime(descriptor, (wire.last_heard, wire.last_heard))
    with suppress(OSError):
        _write(descriptor, {**claim, "abandoned": True})


def _write(descriptor: int, holder: dict[str, Any]) -> None:
    text = json.dumps(holder).encode()
    os.pwrite(descriptor, text, 0)
    os.ftruncate(descriptor, len(text))
