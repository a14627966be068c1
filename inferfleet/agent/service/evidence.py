"""Sends a service's evidence to the controller, compressed and less what that has already."""

from __future__ import annotations

import base64
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from inferfleet.agent.host.system import commit, delete, write_json
from inferfleet.agent.rpc import wire
from inferfleet.probe.files import draft_of
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.evidence import BLOCK, installed_packages, sources


def send_evidence(
    layout: Layout,
    name: str,
    known: dict[str, tuple[int, str]],
    proof: str | None,
    bench: bool = False,
    failure: bool = False,
) -> list[str]:
    """`known` has the size and hash of the controller's copies. Returns the runtime's packages.

    For each file one piece gives its name and how much of the known copy it `keeps`, and the
    pieces that follow have the rest. So of a log that has grown, only the new end travels.
    """
    service = layout.service(name)
    for file, read in sources(service, proof, bench, failure):
        size, digest = known.get(file, (0, ""))
        keeps = size if size and _digest_of_start(read(), size) == digest else 0
        wire.send_piece(file=file, keeps=keeps)
        for page in _pages(read(), keeps):
            if wire.hung_up.is_set():
                raise EOFError
            wire.send_piece(data=base64.b64encode(zlib.compress(page)).decode())
    return installed_packages(service)


def keep_failure(layout: Layout, name: str, proof: str | None, summary: dict[str, Any]) -> None:
    """For `collect`, since a revert begins new logs."""
    service = layout.service(name)
    draft = draft_of(service.failed)
    delete(draft)
    draft.mkdir(mode=0o700, parents=True)
    try:
        for file, read in sources(service, proof):
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            with (draft / file).open("wb") as copy:
                copy.writelines(read())
        write_json(draft / "summary.json", summary)
    except OSError:
        # A revert needs the room more.
        delete(draft)
        raise
    delete(service.failed)
    commit(draft, service.failed)


def _digest_of_start(blocks: Iterable[bytes], size: int) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block[:size])
        if (size := size - len(block)) <= 0:
            break
    return digest.hexdigest()


def _pages(blocks: Iterable[bytes], skip: int) -> Iterator[bytes]:
    for block in blocks:
        yield from (block[start : start + BLOCK] for start in range(skip, len(block), BLOCK))
        skip = max(0, skip - len(block))
