"""The detached process that does one job, and leaves its progress and its outcome in files."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from typing import Any, cast

from inferfleet.agent.background import batches
from inferfleet.agent.host.system import write_json
from inferfleet.agent.process import watchdog
from inferfleet.agent.rpc import wire
from inferfleet.probe.files import read_json
from inferfleet.probe.jobs.tasks import run_job
from inferfleet.probe.layout import Layout
from inferfleet.probe.records import Job


def work(layout: Layout, name: str) -> None:
    service = layout.service(name)
    job = cast(Job, read_json(service.job / "job.json"))
    latest: dict[str, Any] = {}

    def report(text: str, done: int | None = None, total: int | None = None) -> None:
        latest.update(text=text, done=done, total=total)

    def keep_writing() -> None:
        written = ""
        while True:
            time.sleep(wire.REPORT_SECONDS)
            if (text := json.dumps(dict(latest))) != written:
                with suppress(OSError):
                    (service.job / "progress.json").write_text(written := text)

    threading.Thread(target=keep_writing, daemon=True).start()

    def do_it() -> Any:
        result = (batches.run if job["task"] == "batch" else run_job)(service, job, report)
        if job["task"] == "verify":
            watchdog.mark_verified(service)
        return result

    write_json(service.job / "outcome.json", wire.outcome_of(do_it))
