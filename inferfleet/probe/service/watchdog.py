"""Reads what the watchdog has been asked to do, and what it makes of each replica."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from inferfleet.probe.commands import processes, stat_fields
from inferfleet.probe.files import link_name, read_json
from inferfleet.probe.host.system import boot_id
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.records import Proof, Verdict, WatchdogSettings
from inferfleet.probe.service.checkpoints import latest_proof
from inferfleet.probe.service.damage import file_digest
from inferfleet.probe.service.history import deploying
from inferfleet.probe.service.supervisors import unit_state

WATCHDOG_FORMAT = 1
UNIT = "inferfleet.watchdog.service"
VERDICTS = OK, HUNG, VERIFYING, FAILING, GIVEN_UP = "ok", "hung", "verifying", "failing", "given up"
# How often a gateway asks whether a replica may have requests.
GATEWAY_POLL_MS = 500


def read_settings(service: ServiceFolder) -> WatchdogSettings:
    return cast(WatchdogSettings, read_json(service.watchdog_file))


def verdict_file(service: ServiceFolder, replica: int) -> Path:
    return service.verdicts / f"{replica}.json"


def read_verdict(service: ServiceFolder, replica: int) -> Verdict:
    return cast(Verdict, read_json(verdict_file(service, replica)))


def process_name(pid: int) -> str | None:
    """No other process has this name, in this boot or any other. None once it has ended."""
    fields = stat_fields(pid)
    return f"{pid}/{int(fields[19])}/{_boot()}" if fields and fields[0] != b"Z" else None


def is_running(process: str | None) -> bool:
    return bool(process and process_name(pid_of(process)) == process)


def is_of_this_boot(process: str) -> bool:
    return process.endswith(_boot())


def pid_of(process: str) -> int:
    return int(process.partition("/")[0])


def present_verdict(stored: Verdict) -> Verdict:
    """A verdict is on one process. Whatever follows that process has yet to be verified."""
    if not stored or stored.get("verdict") == GIVEN_UP or is_running(stored.get("process")):
        return stored
    return {**stored, "verdict": VERIFYING}


def passed_proof(service: ServiceFolder) -> Proof:
    """What the current start has passed. Empty until then, as it is the controller's to watch.

    A release that fails new checks goes on serving, and has still passed the old ones.
    """
    if proof := service.current_proof():
        return proof
    has_passed = service.verdicts.exists() and not deploying(service.layout)
    key = latest_proof(service, link_name(service.current)) if has_passed else None
    return service.read_proof(key)


def is_watched(service: ServiceFolder) -> bool:
    return bool(read_settings(service).get("timeout") and passed_proof(service))


def zipapp_of(layout: Layout) -> Path:
    return layout.watchdog / "watchdog.pyz"


def record_of(layout: Layout) -> Path:
    return layout.watchdog / "installed.json"


def describe_watchdog(layout: Layout) -> dict[str, Any]:
    """A damaged copy has no version."""
    record = read_json(record_of(layout))
    is_whole = record and record.get("sha256") == file_digest(zipapp_of(layout))
    return {
        "version": record.get("version") if is_whole else None,
        "running": bool(record) and watchdog_runs(layout),
    }


def watchdog_runs(layout: Layout) -> bool:
    if layout.supervisor != "systemd":
        return bool(watchdog_processes(layout))
    state = unit_state(UNIT)
    return state.running and state.enabled


def watchdog_processes(layout: Layout) -> list[int]:
    """Without systemd: the watchdog, and the shell that starts it again."""
    ending, found = b"\0%s\0watch\0" % os.fsencode(zipapp_of(layout)), []
    for pid in processes():
        with suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(ending):
                found.append(pid)
    return found


@cache
def _boot() -> str:
    return boot_id(Layout())
