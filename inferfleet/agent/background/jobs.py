"""Runs the probe's slow work detached, so that it outlives a dropped connection."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from inferfleet.agent.background import launcher
from inferfleet.agent.host.reserve import naming_a_full_disk
from inferfleet.agent.host.system import delete, kill, naming, wait_for, write_json
from inferfleet.agent.rpc import code, wire
from inferfleet.probe.commands import session_members
from inferfleet.probe.errors import Failure, failure_of
from inferfleet.probe.files import read_json, read_text
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.records import Job


def follow(layout: Layout, name: str, job: Job) -> Any:
    """Start `job`, unless it is already under way or done, and wait for its result."""
    attend(layout, name, job, math.inf)
    folder = layout.service(name).job
    outcome = read_json(folder / "outcome.json")
    if "result" not in outcome:
        output = read_text(folder / "output.log")
        with naming_a_full_disk(layout):
            raise failure_of({"error": f"the probe was stopped. {output}".strip(), **outcome})
    return outcome["result"]


def attend(layout: Layout, name: str, job: Job, seconds: float) -> bool:
    """Like `follow`, but waits only for `seconds`. Returns whether the job has ended."""
    service, began = layout.service(name), time.monotonic()
    folder = service.job
    if read_json(folder / "job.json") != job:
        # One job at a time: what an interrupted run left going would spoil a measurement.
        cancel(service)
        _start(service, job)
    shown = None
    while not (folder / "outcome.json").exists() and _live_pid(folder):
        waited = time.monotonic() - began
        if wire.hung_up.is_set() or waited > seconds:
            return False
        # The end of a short job is noticed at once, and a long one costs next to nothing.
        time.sleep(min(wire.REPORT_SECONDS, 0.01 + waited / 20))
        progress = read_json(folder / "progress.json")
        if progress and progress != shown:
            wire.report(**progress)
            shown = progress
    return True


def wait_out(layout: Layout, name: str) -> Any:
    """The result of whatever job an earlier run left, once it has ended; None if it has none."""
    with suppress(Failure):
        return follow(layout, name, cast(Job, read_json(layout.service(name).job / "job.json")))
    return None


def has_job(service: ServiceFolder) -> bool:
    return bool(_live_pid(service.job))


def cancel(service: ServiceFolder) -> None:
    if pid := _live_pid(service.job):
        kill(session_members(pid))
        wait_for(lambda: not _live_pid(service.job), 5)
    delete(service.job)


def detach(arguments: list[str], **streams: Any) -> int:
    """Start the agent again, in a session of its own."""
    argv = [sys.executable, "-I", "-S", code.location(), *arguments]
    return subprocess.Popen(argv, pass_fds=code.descriptors, start_new_session=True, **streams).pid


def _start(service: ServiceFolder, job: Job) -> None:
    folder = service.job
    folder.mkdir(mode=0o700)
    write_json(folder / "job.json", job)
    pid = launcher.launch(service.layout, service.name, folder / "output.log")
    try:
        with naming(folder / "pid"):
            (folder / "pid").write_text(str(pid))
    except OSError:
        # No later request could find it, or end it.
        kill([pid, *session_members(pid)])
        raise


def _live_pid(folder: Path) -> int | None:
    """The job's process is the one on file, as long as it still writes to the job's log."""
    try:
        pid = int(read_text(folder / "pid"))
        return pid if os.path.samefile(f"/proc/{pid}/fd/1", folder / "output.log") else None
    except (OSError, ValueError):
        return None
