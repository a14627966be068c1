"""Who has deployed what on a host, and who is deploying now."""

from __future__ import annotations

import fcntl
import json
from contextlib import suppress
from typing import Any

from inferfleet.probe.files import read_json, read_text
from inferfleet.probe.layout import Layout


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
