"""Deletes what no current or previous release needs."""

from __future__ import annotations

from inferfleet.agent.host.system import delete, rename
from inferfleet.agent.storage.images import remove_image
from inferfleet.probe.files import draft_of
from inferfleet.probe.layout import MARKER, Layout
from inferfleet.probe.service.unused import leftovers


def prune(layout: Layout, names: list[str]) -> list[str]:
    """Return what went."""
    items = leftovers(layout, names)
    for item in items:
        path = layout.root / item
        if item.startswith("images/"):
            remove_image(layout, path.name)
            continue
        if (path / MARKER).exists() and not path.name.startswith("."):
            # So that half of it never passes for the whole.
            delete(draft_of(path))
            rename(path, draft_of(path))
            path = draft_of(path)
        # The marker goes last. Files are not flushed one by one, as there may be many thousands.
        for child in [child for child in path.iterdir() if child.name != MARKER]:
            if child.is_dir():
                delete(child)
            else:
                child.unlink()
        delete(path)
    return items
