"""The detached process that does one job, and leaves its progress and its outcome in files."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from inferfleet.agent.background import batches
from inferfleet.agent.host.system import write_json
from inferfleet.agent.rpc import wire
from inferfleet.agent.rpc.wire import REPORT_SECONDS
from inferfleet.probe.layout import Layout, ServiceFolder, read_json


def work(layout: Layout, name: str) -> None:
    service = layout.service(name)
    folder = service.job
    job = read_json(folder / "job.json")
    latest: dict[str, Any] = {}

    def report(text: str, done: int | None = None, total: int | None = None) -> None:
        latest.update(text=text, done=done, total=total)

    def keep_writing() -> None:
        written = ""
        while True:
            time.sleep(REPORT_SECONDS)
            if (text := json.dumps(dict(latest))) != written:
                with suppress(OSError):
                    (folder / "progress.json").write_text(written := text)

    threading.Thread(target=keep_writing, daemon=True).start()
    doing = batches.run if job["task"] == "batch" else _prove
    write_json(folder / "outcome.json", wire.outcome_of(lambda: doing(service, job, report)))


def _prove(service: ServiceFolder, job: dict[str, Any], report: Callable[..., None]) -> Any:
    # Imported here so that only the launcher pays for asyncio.
    from inferfleet.probe.jobs.target import Target
    from inferfleet.probe.jobs.tasks import run_task

    target = Target(service, job["restarts"], job["timeout"], report, job["failures"])
    return run_task(target, job["task"], job["arguments"])
