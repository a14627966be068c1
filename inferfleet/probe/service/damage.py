"""Finds the files on a host that are no longer as they were written.

Each fault is a sentence without its full stop, which names the file from the root folder.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.files import NO_SUCH_FILE, finished_items, read_json, read_manifest, read_text
from inferfleet.probe.layout import DAMAGED, MARKER, SUPERVISOR_PREFIX, Layout, ServiceFolder
from inferfleet.probe.records import items_of

MAX_NAMED = 3
# No start reads the others: packages are hashed before each use.
_CHECKED_STORES = ("runtimes", "models", "tools")


def store_damage(layout: Layout) -> dict[str, str]:
    """By STORE/ITEM."""
    folders = (
        layout.stored(store, item)
        for store in _CHECKED_STORES
        for item in finished_items(layout.root / store)
    )
    return {_title(folder): fault for folder in folders if (fault := item_damage(folder))}


def item_damage(folder: Path) -> str | None:
    """By sizes, and by what hashing has found before. It reads none of the item's files."""
    try:
        marker = read_json(folder / MARKER)
    except OSError as error:
        # As with the lost+found of a disk that is mounted on the store.
        return f"{_title(folder)}/{MARKER} cannot be read ({error.strerror})"
    # Only a virtual environment from an earlier version has no list of its files.
    if "entries" not in marker and not (marker and (folder / "pyvenv.cfg").exists()):
        return f"{_title(folder)}/{MARKER} {_unreadable(folder / MARKER)}"
    hashed = read_json(folder / DAMAGED).get("files", ())
    faults = dict.fromkeys(hashed, "fails its hash")
    for entry in checked_entries(marker):
        if fault := _entry_fault(f"{folder}/{entry['name']}", entry):
            faults[entry["name"]] = fault
    return some([f"{_title(folder)}/{name} {fault}" for name, fault in faults.items()]) or None


def checked_entries(marker: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Python writes its bytecode again where it may, and that is no damage."""
    return [entry for entry in marker.get("entries", ()) if "__pycache__/" not in entry["name"]]


def _entry_fault(path: str, entry: Mapping[str, Any]) -> str | None:
    try:
        status = os.lstat(path) if "link" in entry else os.stat(path)
    except OSError:
        return "is missing"
    if status.st_size != entry.get("size", status.st_size):
        return f"has {status.st_size:,} of its {entry['size']:,} bytes"
    return "is not executable" if entry.get("executable") and not status.st_mode & 0o100 else None


def service_damage(service: ServiceFolder, was_started: bool) -> list[str]:
    """Of the files beside its releases. Only a new start writes these again."""
    state, current = service.state(), service.current
    scripts = ((service.path / name, digest) for name, digest in state.get("scripts", {}).items())
    paths = [path for path, digest in scripts if file_digest(path) != digest]
    if was_started and "started" not in state:
        paths.append(service.state_file)
    if was_started and not (current.is_symlink() and current.is_dir()):
        paths.append(current)
    if _has_lost_secrets(service) or (was_started and not service.secrets_file.exists()):
        paths.append(service.secrets_file)
    return [_fault(service, path) for path in paths]


def proof_damage(service: ServiceFolder) -> str | None:
    if (key := service.state().get("proof")) and not service.current_proof():
        return _fault(service, service.proof(key) / "proof.json")
    return None


def release_damage(
    service: ServiceFolder, release: Path, digests: Mapping[str, str | None] | None = None
) -> list[str]:
    """A changed file that ends with a whole line is taken for an edit, which may well start."""
    written = read_json(release / MARKER)
    digests = digests or {name: file_digest(release / name) for name in written}
    changed = (release / name for name in written if digests.get(name) != written[name])
    return [_fault(service, path) for path in changed if not _ends_whole(path)]


def _ends_whole(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        end = file.read()
        return end.endswith(b"\n") and end != b"\\\n"
    return False


def start_damage(service: ServiceFolder, release: Path) -> str | None:
    """What would spoil a start of the release in that folder."""

    def faults() -> Iterator[str | None]:
        yield from release_damage(service, release)
        if _has_lost_secrets(service):
            yield _fault(service, service.secrets_file)
        for store, item in items_of(read_manifest(release)):
            yield None if store == "images" else item_damage(service.layout.stored(store, item))
        if service.layout.supervisor == "supervisord" and not whole_supervisord(service):
            yield "tools/ has no whole copy of supervisord"

    return next(filter(None, faults()), None)


def whole_supervisord(service: ServiceFolder) -> Path | None:
    """The copy that it was deployed with. If that or its record is damaged, any other will do."""
    names = [service.state().get("supervisord"), *finished_items(service.layout.root / "tools")]
    copies = (name for name in names if name and name.startswith(SUPERVISOR_PREFIX))
    folders = (service.layout.stored("tools", name) for name in copies)
    return next((folder for folder in folders if not item_damage(folder)), None)


def file_digest(path: Path) -> str | None:
    digest = hashlib.sha256()
    with suppress(*NO_SUCH_FILE), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return digest.hexdigest()
    return None


def some(names: Sequence[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _unreadable(path: Path) -> str:
    if not path.exists():
        return "is missing"
    return "is damaged" if path.stat().st_size else "is empty"


def _title(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def _fault(service: ServiceFolder, path: Path) -> str:
    return f"{path.relative_to(service.layout.root)} {_unreadable(path)}"


def _has_lost_secrets(service: ServiceFolder) -> bool:
    is_cut_short = read_text(service.secrets_file)[-1:] not in ("", "\n")
    names = service.state().get("secret_names") or ()
    return is_cut_short or not {*names} <= {*service.secrets()}
