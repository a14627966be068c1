"""Streams files from the controller to a host: no temporary copy, no SFTP, and little memory."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from inferfleet.agent.rpc import wire
from inferfleet.agent.storage.releases import put_release
from inferfleet.agent.storage.store import finish, put
from inferfleet.artifacts.local import digest_of
from inferfleet.errors import Failure
from inferfleet.plan.ids import sha256
from inferfleet.plan.release.spec import File, Release
from inferfleet.probe.errors import HashMismatch
from inferfleet.steps.console import Report
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.rpc.connection import Connection, ConnectionLost, Payload, sending

BLOCK = 1 << 18
# A host's refusal is heard only at the end of a request, so none is longer than it must be.
REQUEST_BYTES = 1 << 28

Content = bytes | Path
# As agent/host/files.py describes it, or {"name", "link"}.
Entry = dict[str, Any]


class _Place(TypedDict):
    store: str
    item: str


@dataclass(frozen=True, eq=False)
class Artifact:
    """An item of a host's store: what it holds, and where the controller gets that."""

    store: str
    item: str
    entries: Sequence[Entry]
    # Gives the named files. It may have to download them, so it is asked only for what is sent.
    locate: Callable[[Sequence[str]], Mapping[str, Content]]
    # For a host that downloads for itself: the headers that each site wants.
    headers: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)

    @property
    def where(self) -> _Place:
        return {"store": self.store, "item": self.item}


def describe(name: str, content: Content, executable: bool = False) -> Entry:
    digest = digest_of(content) if isinstance(content, Path) else sha256(content)
    return {"name": name, "size": _size(content), "sha256": digest, "executable": executable}


def upload(plan: HostPlan, artifact: Artifact) -> None:
    """Send what the host lacks. After a lost connection, the transfer resumes."""
    sizes = {entry["name"]: entry.get("size", 0) for entry in artifact.entries}
    contents = artifact.locate(list(plan.agent.remote(finish)(**artifact.where)))

    def send_the_rest(connection: Connection) -> None:
        missing = connection.remote(finish)(**artifact.where)
        tally = _Tally(plan, report, sum(sizes[name] - start for name, start in missing.items()))
        for files in _batches(missing, sizes):
            pieces = [(contents[name], start, sizes[name]) for name, start in files.items()]
            try:
                payload = sending(_payload(pieces, tally))
                connection.remote(put)(**artifact.where, files=files, payload=payload)
            except HashMismatch as failure:
                source = contents[failure.file]
                advice = f"It came from {source!s}. Replace or delete that, and run again."
                if files[failure.file]:
                    advice = "The part that the host had was damaged, and is deleted. Run again."
                raise Failure(f"{failure} {advice}") from None

    with plan.progress(artifact.item) as report:
        try:
            plan.agent.converse(send_the_rest)
        except ConnectionLost as lost:
            advice = "The host keeps what it has: run again to resume."
            raise ConnectionLost(f"{lost} {advice}") from None


def send_release(plan: HostPlan, name: str, release: Release) -> None:
    with sending_files(plan, release.id, release.files) as (entries, payload):
        plan.agent.remote(put_release)(name, release.id, entries, payload)


@contextmanager
def sending_files(
    plan: HostPlan, title: str, files: Mapping[str, File]
) -> Iterator[tuple[list[Entry], wire.Payload]]:
    """The arguments by which a handler receives files."""
    entries = [
        {"name": path, "size": _size(f.content), "sha256": f.digest, "executable": f.executable}
        for path, f in files.items()
    ]
    pieces = [(file.content, 0, _size(file.content)) for file in files.values()]
    with plan.progress(title) as report:
        tally = _Tally(plan, report, sum(size for _, _, size in pieces))
        yield entries, sending(_payload(pieces, tally))


def _size(content: Content) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _batches(missing: Mapping[str, int], sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    batch: dict[str, int] = {}
    size = 0
    for name, start in missing.items():
        batch[name] = start
        size += sizes[name] - start
        if size >= REQUEST_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


@dataclass
class _Tally:
    plan: HostPlan
    report: Report
    total: int
    done: int = 0

    def add(self, size: int) -> None:
        self.done += size
        self.plan.received["controller"] += size
        self.report("sending (MB)", self.done // 10**6, self.total // 10**6)


def _payload(pieces: Sequence[tuple[Content, int, int]], tally: _Tally) -> Payload:
    """Each piece is a content, where to start in it, and its whole size."""
    for content, _, size in pieces:
        if _size(content) != size:
            message = f"{content!s} has {_size(content):,} bytes, not {size:,}."
            raise Failure(f"{message} Replace or delete it, and run again.")
    return Payload(sum(size - start for _, start, size in pieces), _Blocks(pieces, tally))


@dataclass(frozen=True)
class _Blocks:
    pieces: Sequence[tuple[Content, int, int]]
    tally: _Tally

    def __iter__(self) -> Iterator[bytes]:
        for content, start, size in self.pieces:
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                file.seek(start)
                for position in range(start, size, BLOCK):
                    # A file that has shrunk is padded, and so fails its hash on the host.
                    length = min(BLOCK, size - position)
                    yield file.read(length).ljust(length, b"\0")
                    self.tally.add(length)
