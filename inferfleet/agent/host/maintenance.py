"""Marks a host as drained, so that a deploy from any controller passes it over."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from inferfleet.agent.host import lock
from inferfleet.agent.host.system import delete, write_json
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.history import drained

MAINTENANCE_FORMAT = 1


def mark_drained(layout: Layout, names: list[str], reason: str) -> None:
    """`names` are services, or WHOLE_HOST."""
    since = datetime.now(timezone.utc).isoformat(timespec="seconds")
    mark = {"reason": reason, "operator": lock.claim.get("operator"), "since": since}
    _write(layout, drained(layout) | dict.fromkeys(names, mark))


def unmark_drained(layout: Layout, names: list[str]) -> None:
    _write(layout, {name: mark for name, mark in drained(layout).items() if name not in names})


def _write(layout: Layout, marks: dict[str, Any]) -> None:
    if marks:
        write_json(layout.maintenance_file, {"format": MAINTENANCE_FORMAT, "drained": marks})
    else:
        delete(layout.maintenance_file)
