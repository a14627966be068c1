"""Streams files into a host's stores: no temporary copy, no SFTP, and little memory."""

import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.steps.console import Report, progress
from inferfleet.steps.link import Payload
from inferfleet.steps.run import HostPlan

BLOCK = 1 << 18


@dataclass(frozen=True)
class Entry:
    """A file's content, or where on the controller it lies, or the target of a link."""

    content: bytes | Path = b""
    executable: bool = False
    link: str | None = None

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)


def whole_folder(folder: Path) -> dict[str, Entry]:
    """Links are kept as links."""
    entries = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in sorted(folders + files)):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink():
                entries[name] = Entry(link=os.readlink(path))
            elif path.is_file():
                entries[name] = Entry(path, executable=bool(path.stat().st_mode & 0o100))
    return entries


def store(plan: HostPlan, kind: str, item: str, entries: Mapping[str, Entry]) -> None:
    size = sum(entry.size for entry in entries.values())
    plan.agent.call("make_room", store=kind, item=item, size=size)
    send(plan, "put", item, entries, store=kind, item=item)


def send(plan: HostPlan, verb: str, title: str, entries: Mapping[str, Entry], **where: Any) -> None:
    sizes = {name: entry.size for name, entry in entries.items()}
    listing = [
        {"name": name, "link": entry.link}
        if entry.link
        else {"name": name, "size": sizes[name], "executable": entry.executable}
        for name, entry in entries.items()
    ]
    with progress(f"[{plan.host.name}] {title}") as report:
        payload = Payload(sum(sizes.values()), _Contents(entries, sizes, report))
        plan.agent.call(verb, payload=payload, entries=listing, **where)


@dataclass(frozen=True)
class _Contents:
    entries: Mapping[str, Entry]
    sizes: Mapping[str, int]
    report: Report

    def __iter__(self) -> Iterator[bytes]:
        sent, total = 0, sum(self.sizes.values())
        for name, entry in self.entries.items():
            for block in _blocks(entry.content, self.sizes[name]):
                yield block
                sent += len(block)
                self.report("sending (MB)", sent // 10**6, total // 10**6)


def _blocks(content: bytes | Path, size: int) -> Iterator[bytes]:
    """Fails before the last block of a file that has changed, so the host never keeps it."""
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        while size:
            block = file.read(min(size, BLOCK))
            size -= len(block)
            if not block or (not size and file.read(1)):
                raise Failure(f"{content!s} changed while it was being sent. Run again.")
            yield block
