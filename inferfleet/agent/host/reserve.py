"""Holds back some of the disk in a file, so that a revert has room when the rest is full."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferfleet.agent.host.system import flush, naming
from inferfleet.agent.rpc.wire import NO_ROOM
from inferfleet.probe.errors import DiskFull, Failure
from inferfleet.probe.layout import Layout

RESERVE_BYTES = 32 << 20
# What one request is given. It is little, as whatever has filled the disk may still be writing.
REQUEST_BYTES = 2 << 20
# The last of it is for starting the old release, once the new one is stopped.
RESTART_BYTES = 8 << 20


def reserve_file(layout: Layout) -> Path:
    return layout.root / "reserve"


def keep_reserve(layout: Layout) -> None:
    """Make it whole. Fails unless that leaves room to work in."""
    path = reserve_file(layout)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        held = os.fstat(file.fileno()).st_size
        if not _has_room(layout, max(0, RESERVE_BYTES - held) + REQUEST_BYTES):
            raise Failure(
                f"the disk of {layout.root} is too full for a revert after a failed gate. "
                f"Free {(RESERVE_BYTES + REQUEST_BYTES) / 1e6:.0f} MB there, and run again."
            )
        if held < RESERVE_BYTES:
            with naming(path):
                os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
            flush(path)
            flush(path.parent)


def release_room(layout: Layout, size: int = REQUEST_BYTES, keep: int = RESTART_BYTES) -> None:
    """If the disk lacks `size` bytes, give it so many of the reserve, but for the last `keep`."""
    path = reserve_file(layout)
    with suppress(OSError):
        if (held := path.stat().st_size) > keep and _is_full(layout, size):
            os.truncate(path, max(keep, held - size))
            flush(path)


def is_nearly_full(layout: Layout) -> bool:
    return _is_full(layout, RESTART_BYTES)


@contextmanager
def naming_a_full_disk(layout: Layout) -> Iterator[None]:
    """A job or an engine that dies of one cannot write down why."""
    try:
        yield
    except Failure as failure:
        if isinstance(failure, DiskFull) or not _is_full(layout, REQUEST_BYTES // 2):
            raise
        advice = f"The disk of {layout.root} is full. Make room there, and run again."
        raise DiskFull(f"{failure}\n{advice}") from None


def _is_full(layout: Layout, size: int) -> bool:
    """Also for the engine's account, which cannot have the blocks that are kept for root."""
    return shutil.disk_usage(layout.root).free < size or not _has_room(layout, size)


def _has_room(layout: Layout, size: int) -> bool:
    """By trying, as the free space says nothing of quotas and inodes."""
    try:
        with tempfile.TemporaryFile(dir=layout.root) as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        return error.errno not in NO_ROOM
    return True
