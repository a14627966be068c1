"""Whether the disks can take what is to be put in the stores."""

from __future__ import annotations

import shutil
from typing import Any

from inferfleet.probe.files import draft_of, read_json
from inferfleet.probe.layout import MARKER, Layout


def shortfalls(layout: Layout, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each disk that is too small. An item has a "store", its name as "item", and "entries"."""
    disks: dict[int, dict[str, Any]] = {}
    for wanted in items:
        folder = layout.stored(wanted["store"], wanted["item"])
        if folder.exists():
            continue
        markers = folder.parent.glob(f"[!.]*/{MARKER}")
        held = {e.get("sha256") for marker in markers for e in read_json(marker).get("entries", [])}
        place = next(parent for parent in folder.parents if parent.exists())
        disk = {"folder": str(folder.parent), "free": shutil.disk_usage(place).free, "needed": 0}
        disk = disks.setdefault(place.stat().st_dev, disk)
        for entry in (entry for entry in wanted["entries"] if entry["sha256"] not in held):
            begun = draft_of(folder) / entry["name"]
            disk["needed"] += entry["size"] - (begun.stat().st_size if begun.is_file() else 0)
    return [disk for disk in disks.values() if disk["needed"] > disk["free"]]
