"""Leases a host to `tune`, and resumes its service afterwards, with or without the controller.

A detached monitor watches the deploy lock. Once the run that has the lease has lost that lock, the
monitor removes the trial and starts what was paused.
"""

from __future__ import annotations

import subprocess
import threading
import time
from pathlib import Path

from inferfleet.agent.background import jobs
from inferfleet.agent.host import history, lock
from inferfleet.agent.host.system import delete, write_json
from inferfleet.agent.process import pauses
from inferfleet.agent.rpc import wire
from inferfleet.agent.service import lifecycle
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import finished_items, read_json
from inferfleet.probe.layout import CACHES, Layout, ServiceFolder

# For a controller whose connection has dropped to connect again.
GRACE_SECONDS = 10
WATCH_SECONDS = 0.5


def borrow(layout: Layout, name: str) -> None:
    """`name` is the trial's. What an earlier run has left of one is taken over."""
    lease, run = _lease_file(layout.service(name)), lock.claim["run"]
    earlier = read_json(lease)
    if earlier.get("run") != run:
        caches = earlier.get("caches", finished_items(layout.root / CACHES))
        write_json(lease, {"run": run, "caches": caches})
        nowhere = subprocess.DEVNULL
        jobs.detach(["keep", name], stdin=nowhere, stdout=nowhere, stderr=nowhere)


def pause_for(layout: Layout, name: str, service: str) -> None:
    history.note(layout, service, "paused", detail="for tune")
    jobs.cancel(layout.service(service))
    pauses.pause(layout.service(service), name)


def give_back(layout: Layout, name: str) -> None:
    """Remove the trial, with the compile caches that it has made, and start what was paused."""
    caches = set(finished_items(layout.root / CACHES))
    kept = set(read_json(_lease_file(layout.service(name))).get("caches", caches))
    others = [one for one in layout.services() if one.name != name]
    kept |= {record.get("cache") for one in others for record in (one.manifest(), one.state())}
    for paused in pauses.paused_by(layout, name):
        history.note(layout, paused.name, "resumed", detail="after tune")
    lifecycle.stop(layout, name)
    for cache in caches - kept:
        delete(layout.stored(CACHES, cache))
    lifecycle.remove(layout, name)


def keep(layout: Layout, name: str) -> None:
    """The monitor's process. It ends with the lease."""
    lease = _lease_file(layout.service(name))
    run, heard = read_json(lease).get("run"), time.monotonic()
    threading.Thread(target=_stay_heard, daemon=True).start()
    while run and read_json(lease).get("run") == run:
        time.sleep(WATCH_SECONDS)
        if lock.is_held_by(layout, run):
            heard = time.monotonic()
        elif time.monotonic() - heard > GRACE_SECONDS and _take_lock(layout, run):
            if read_json(lease).get("run") == run:
                _end_alone(layout, name, run)
            return


def _take_lock(layout: Layout, run: str) -> bool:
    try:
        lock.lock(layout, f"{run}-keeper", "the end of an interrupted tune")
    except Failure:
        return False
    return True


def _end_alone(layout: Layout, name: str, run: str) -> None:
    paused = pauses.paused_by(layout, name)
    give_back(layout, name)
    for service in paused:
        if job := pauses.verification(layout, service.name, run):
            jobs.attend(layout, service.name, job, seconds=0)


def _stay_heard() -> None:
    """The lock's lease goes by when its controller was last heard, and a monitor has none."""
    while True:
        wire.hear()
        time.sleep(WATCH_SECONDS)


def _lease_file(trial: ServiceFolder) -> Path:
    return trial.path / "loan.json"
