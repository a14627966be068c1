"""The stores of runtimes and models. An item fills a draft, and gets its name once it is whole.

`begin` and `finish` return what is missing: each file's name, with the offset to resume at.
A damaged item is repaired through a draft too, which starts with the files that are still whole.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from inferfleet.agent.host.files import Entry, bytes_held, fill
from inferfleet.agent.host.system import commit, delete, flush_tree, rename, write_json
from inferfleet.agent.rpc.wire import Meter, Payload
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import draft_of, read_json, read_manifest
from inferfleet.probe.layout import DAMAGED, MARKER, Layout, ServiceFolder
from inferfleet.probe.records import items_of
from inferfleet.probe.service.damage import checked_entries, file_digest, item_damage

Missing = dict[str, int]

# A file that a site refuses is no reason to send all the others another way. So many are.
MAX_FAILURES = 3
HASHED_AT_ONCE = 8


class PartialDownload:
    def __init__(self, layout: Layout, store: str, item: str) -> None:
        self.folder = layout.stored(store, item)
        self.path = draft_of(self.folder)
        self.marker, self.files = _read_marker(self.path / MARKER, _stamp(self.path / MARKER))

    def missing(self) -> Missing:
        held = {name: bytes_held(self.path / name, entry) for name, entry in self.files.items()}
        return {name: offset for name, offset in held.items() if offset is not None}

    def size_of(self, missing: Missing) -> int:
        return sum(self.files[name]["size"] - offset for name, offset in missing.items())

    def receive(self, missing: Missing, blocks: Callable[[int], Iterable[bytes]]) -> None:
        """`blocks` gives so many of a stream's bytes. The stream holds the files in order."""
        with self.watching_the_disk():
            for name, offset in missing.items():
                entry = self.files[name]
                fill(self.path / name, entry, offset, blocks(entry["size"] - offset))

    @contextmanager
    def watching_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            require_room(self.folder, self.size_of(self.missing()))
            raise


def begin(
    layout: Layout, store: str, item: str, service: str, entries: list[dict[str, Any]]
) -> Missing | None:
    """Start a draft, or take up an earlier one. None when the item is there, and whole."""
    draft = PartialDownload(layout, store, item)
    if fingerprint(draft.marker.get("entries", [])) != fingerprint(entries):
        delete(draft.path)
    for entry in entries:
        check_name(entry["name"])
    write_json(draft.path / MARKER, {"service": service, "entries": entries})
    draft = PartialDownload(layout, store, item)
    _reuse_files(draft)
    missing = draft.missing()
    if draft.folder.exists() and not missing:
        finish(layout, store, item)
        return None
    require_room(draft.folder, draft.size_of(missing))
    return missing


def put(layout: Layout, store: str, item: str, files: Missing, payload: Payload) -> None:
    PartialDownload(layout, store, item).receive(files, payload.blocks)


def receive_files(folder: Path, entries: Iterable[Entry], payload: Payload) -> None:
    for entry in entries:
        check_name(entry["name"])
        fill(folder / entry["name"], entry, 0, payload.blocks(entry["size"]))


def download(
    layout: Layout, store: str, item: str, headers: Mapping[str, Mapping[str, str]]
) -> int:
    """Get the files whose sites this host reaches, and count the bytes. `headers` go by site."""
    # Imported here so that a survey does not pay for urllib.
    from inferfleet.agent.host.downloads import download_file, is_reachable

    draft = PartialDownload(layout, store, item)
    missing = draft.missing()
    sites = {name: site_of(draft.files[name].get("url")) for name in missing}
    reachable = {site for site in set(sites.values()) if site and is_reachable(site)}
    wanted = {name: start for name, start in missing.items() if sites[name] in reachable}
    meter = Meter("downloading", draft.size_of(wanted))
    failures: list[Failure] = []
    with draft.watching_the_disk():
        for name in wanted:
            entry, asked = draft.files[name], headers.get(sites[name], {})
            try:
                download_file(draft.path / name, entry, asked, meter)
            except Failure as failure:
                failures.append(failure)
            if len(failures) == MAX_FAILURES:
                break
    if failures:
        raise failures[0]
    return meter.done


def finish(layout: Layout, store: str, item: str) -> Missing:
    """Give the item its name, if nothing is missing."""
    draft = PartialDownload(layout, store, item)
    if draft.folder.exists() and not draft.marker:
        return {}
    if missing := draft.missing():
        return missing
    # Links come last, so that no file is written through one.
    for entry in (entry for entry in draft.marker["entries"] if "link" in entry):
        link = draft.path / entry["name"]
        link.parent.mkdir(parents=True, exist_ok=True)
        delete(link)
        link.symlink_to(entry["link"])
    put_in_place(draft.path, draft.folder)
    return {}


def put_in_place(draft: Path, folder: Path) -> None:
    """An item that is there keeps its folder, which a running container may have mounted."""
    if not folder.exists():
        commit(draft, folder)
        return
    # Files that its marker does not list are the engine's, or the operator's.
    old = {entry["name"] for entry in read_json(folder / MARKER).get("entries", [])}
    new = {path.relative_to(draft).as_posix() for path in _files_below(draft)}
    flush_tree(draft)
    for name in old - new:
        delete(folder / name)
    for name in new - {MARKER}:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and not path.is_symlink():
            delete(path)
        (draft / name).replace(path)
    flush_tree(folder)
    delete(folder / DAMAGED)
    rename(draft / MARKER, folder / MARKER)
    delete(draft)


def verify(layout: Layout, items: list[tuple[str, str]]) -> list[str]:
    """Hash these items' files, and return their faults. Later surveys report them too."""
    # Imported here so that a transfer does not pay for it.
    from concurrent.futures import ThreadPoolExecutor

    folders = [folder for item in items if (folder := layout.stored(*item)).exists()]
    for folder in folders:
        files = [entry for entry in checked_entries(read_json(folder / MARKER)) if "size" in entry]
        with ThreadPoolExecutor(HASHED_AT_ONCE) as pool:
            digests = pool.map(file_digest, (folder / entry["name"] for entry in files))
            wrong = [e["name"] for e, digest in zip(files, digests) if digest != e["sha256"]]
        if wrong:
            write_json(folder / DAMAGED, {"files": wrong})
    return list(filter(None, map(item_damage, folders)))


def list_entries(folder: Path) -> Iterator[dict[str, Any]]:
    for path in _files_below(folder):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            yield {"name": name, "link": os.readlink(path)}
        else:
            status = path.stat()
            content = {"size": status.st_size, "sha256": file_digest(path)}
            yield {"name": name, **content, "executable": bool(status.st_mode & 0o100)}


def _files_below(folder: Path) -> Iterator[Path]:
    """And links, which are not followed."""
    for parent, folders, files in os.walk(folder):
        paths = (Path(parent, name) for name in sorted(folders + files))
        yield from (path for path in paths if path.is_symlink() or path.is_file())


def mark_as_ours(service: ServiceFolder) -> None:
    """Give its items back the markers that they have lost, or `empty` would leave them."""
    items = [("tools", service.state().get("supervisord"))]
    for release in service.path.glob("releases/*"):
        items += items_of(read_manifest(release))
    for folder in (service.layout.stored(store, item) for store, item in items if item):
        if folder.is_dir() and not (folder / MARKER).exists():
            write_json(folder / MARKER, {"service": service.name})


def entries_of(layout: Layout, store: str, item: str) -> list[dict[str, Any]]:
    return list(read_json(layout.stored(store, item) / MARKER).get("entries", []))


def empty(layout: Layout, store: str) -> None:
    """Delete what we put there. A store may be a disk of the site's, with other files on it."""
    for marker in list((layout.root / store).glob(f"*/{MARKER}")):
        delete(marker.parent)
    with suppress(OSError):
        (layout.root / store).rmdir()


def require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder.parent).free
    if size > free:
        raise Failure(
            f"{folder.name} needs {size / 1e6:,.0f} MB more, and {folder.parent} has "
            f"{free / 1e6:,.0f} MB free. Make room there, or mount a larger disk on it."
        )


def check_name(name: str) -> None:
    if name.startswith("/") or ".." in name.split("/") or name in ("", MARKER):
        raise Failure(f"the file name {name!r} leads out of its folder")


def site_of(url: str | None) -> str:
    return "/".join(url.split("/")[:3]) if url and url.startswith(("http:", "https:")) else ""


def fingerprint(entries: Iterable[Entry]) -> dict[str, str]:
    return {entry["name"]: entry.get("sha256") or entry["link"] for entry in entries}


def _reuse_files(draft: PartialDownload) -> None:
    """A new revision, a new runtime or a repair needs mostly files that are here. Link those."""
    known: dict[tuple[str, bool], Path] = {}
    for marker in draft.folder.parent.glob(f"[!.]*/{MARKER}"):
        for entry in read_json(marker).get("entries", []):
            known[_content(entry)] = marker.parent / entry["name"]
    for name in draft.missing():
        entry, path = draft.files[name], draft.path / name
        twins = dict.fromkeys([draft.folder / name, known.get(_content(entry))])
        whole = (one for one in twins if one and file_digest(one) == entry["sha256"])
        if twin := next(whole, None):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            with suppress(OSError):
                os.link(twin, path)
                path.chmod(0o555 if entry.get("executable") else 0o444)


@lru_cache(maxsize=8)
def _read_marker(path: Path, stamp: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """With its files by name. Remembered, as it lists them all and each request brings a few."""
    marker = read_json(path)
    return marker, {e["name"]: e for e in marker.get("entries", []) if "link" not in e}


def _stamp(path: Path) -> object:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    return None


def _content(entry: Mapping[str, Any]) -> tuple[str, bool]:
    return entry.get("sha256", ""), bool(entry.get("executable"))
