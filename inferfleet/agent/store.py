"""Receives runtimes, models and releases. A folder gets its name only once it is whole."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.agent.account import hide_from_others
from inferfleet.agent.system import delete, write_json
from inferfleet.agent.wire import Payload
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout, link_name

MARKER = ".from-inferfleet"


def make_room(layout: Layout, store: str, item: str, size: int) -> None:
    """Asked before a transfer, so that a full disk is not found hours into it."""
    folder = layout.stored(store, item)
    folder.parent.mkdir(parents=True, exist_ok=True)
    delete(_draft(folder))
    free = shutil.disk_usage(folder.parent).free
    if size > free:
        raise Failure(
            f"{item} needs {size / 1e6:,.0f} MB, and {folder.parent} has {free / 1e6:,.0f} MB free."
            " Make room there, or mount a larger disk on it."
        )


def put(
    layout: Layout, store: str, item: str, entries: list[dict[str, Any]], payload: Payload
) -> None:
    folder = layout.stored(store, item)
    if not folder.exists():
        _receive(folder, entries, payload).rename(folder)


def empty(layout: Layout, store: str) -> None:
    """Delete what we put there. A store may be a disk of the site's, with other files on it."""
    for marker in list((layout.root / store).glob(f"*/{MARKER}")):
        delete(marker.parent)
    with suppress(OSError):
        (layout.root / store).rmdir()


def put_release(
    layout: Layout, name: str, release: str, entries: list[dict[str, Any]], payload: Payload
) -> None:
    service = layout.service(name)
    folder = service.release(release)
    draft = _receive(folder, entries, payload)
    if (draft / "files").is_dir():
        hide_from_others(layout, draft / "files")
    if link_name(service.current) == release:
        # The engine may have started from an edited copy: it needs a restart, even by a later run.
        write_json(service.state_file, {**service.state(), "stale": True})
    delete(folder)
    draft.rename(folder)


def _draft(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.part")


def _receive(folder: Path, entries: list[dict[str, Any]], payload: Payload) -> Path:
    draft = _draft(folder)
    delete(draft)
    draft.mkdir(parents=True)
    (draft / MARKER).touch()
    try:
        # Links come last, so that nothing is written through one.
        for entry in sorted(entries, key=lambda entry: "link" in entry):
            _write(draft, entry, payload)
    except BaseException:
        delete(draft)
        raise
    return draft


def _write(draft: Path, entry: dict[str, Any], payload: Payload) -> None:
    path = draft / entry["name"]
    if draft.resolve() not in (path.parent.resolve() / path.name).parents or path.name == "..":
        raise Failure(f"the file name {entry['name']!r} leads out of its folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    if "link" in entry:
        path.symlink_to(entry["link"])
        return
    with path.open("xb") as file:
        file.writelines(payload.blocks(entry["size"]))
        file.flush()
        os.fsync(file.fileno())
    path.chmod(0o555 if entry["executable"] else 0o444)
