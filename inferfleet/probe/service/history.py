"""Who has deployed what on a host, who is deploying now, and who has drained it."""

from __future__ import annotations

import fcntl
import json
from contextlib import suppress
from typing import Any

from inferfleet.probe.files import read_json, read_text
from inferfleet.probe.layout import WHOLE_HOST, Layout, ServiceFolder


def read_history(layout: Layout) -> list[dict[str, Any]]:
    """The oldest entry first. One that a power cut has torn is left out."""
    entries = []
    for line in read_text(layout.history_file).splitlines():
        with suppress(ValueError, TypeError):
            entries.append(dict(json.loads(line)))
    return entries


def deploying(layout: Layout) -> str | None:
    with suppress(OSError), layout.lock_file.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return str(read_json(layout.lock_file).get("operator", "someone"))
    return None


def drained(layout: Layout) -> dict[str, Any]:
    """The marks, by service. A damaged file still keeps the host out of service."""
    if not layout.maintenance_file.exists():
        return {}
    marks = read_json(layout.maintenance_file).get("drained")
    return dict(marks or {WHOLE_HOST: {"reason": f"{layout.maintenance_file} is damaged"}})


def is_drained(service: ServiceFolder) -> bool:
    return bool(drained(service.layout).keys() & {service.name, WHOLE_HOST})
