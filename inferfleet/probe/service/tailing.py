"""Reads engines' logs a piece at a time, so that a controller can follow them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service import supervisors

_CURSOR = "-- cursor: "


def read_logs(
    layout: Layout, names: list[str], cursors: dict[str, Any], backlog: int
) -> dict[str, Any]:
    """The lines after `cursors`, for each SERVICE@REPLICA, and the cursors after those."""
    lines, after = {}, dict(cursors)
    for service in map(layout.service, names):
        for replica in service.replicas():
            key = f"{service.name}@{replica}"
            if layout.supervisor == "systemd":
                text, after[key] = _from_journal(service, replica, cursors.get(key), backlog)
            else:
                path = service.supervisord(replica) / "engine.log"
                text, after[key] = _from_file(path, cursors.get(key))
            new = supervisors.mask_secrets(service, text).split("\n")[:-1]
            lines[key] = new if key in cursors else new[max(0, len(new) - backlog) :]
    return {"lines": lines, "cursors": after}


def _from_journal(
    service: ServiceFolder, replica: int, cursor: str | None, backlog: int
) -> tuple[str, str | None]:
    """It begins at the last start, as earlier lines may hold secrets that we no longer know."""
    if not cursor:
        return supervisors.journal_since_start(service, replica, backlog + 1)
    output = supervisors.journal(service.unit(replica), "--show-cursor", f"--after-cursor={cursor}")
    text, found, after = output.rpartition(_CURSOR)
    return (text, after.strip()) if found else ("", cursor)


def _from_file(path: Path, cursor: list[int] | None) -> tuple[str, list[int] | None]:
    """The cursor is an inode and an offset, so that a rotated log is read from its start."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        inode, offset = cursor or (None, 0)
        is_same = inode == status.st_ino and offset <= status.st_size
        start = max(offset if is_same else 0, status.st_size - supervisors.MAX_LOG_BYTES)
        file.seek(start)
        data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        return whole.decode(errors="replace"), [status.st_ino, start + len(whole)]
    return "", cursor
