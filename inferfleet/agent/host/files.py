"""Fills files from a stream of blocks, and checks each against its hash.

An entry describes a file: {"name", "size", "sha256"}, and perhaps "executable" and "url".
A file is writable while it is partial and read-only once verified, so a transfer can resume.
Small files are flushed together, when their folder is committed (agent/host/system.py).
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferfleet.agent.host.system import naming
from inferfleet.probe.errors import Failure, HashMismatch

BLOCK = 1 << 20

Entry = Mapping[str, Any]

# The small files that this process has hashed. Any other may have lost its content in a power cut.
_verified: set[tuple[Path, str]] = set()


def bytes_held(path: Path, entry: Entry) -> int | None:
    """Where a transfer of this file must begin; None when it is whole and verified."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0
    if not status.st_mode & 0o200:
        return None if status.st_size == entry["size"] and _is_intact(path, entry) else 0
    return status.st_size if status.st_size <= entry["size"] else 0


def _is_intact(path: Path, entry: Entry) -> bool:
    if entry["size"] >= BLOCK or (path, entry["sha256"]) in _verified:
        return True
    _verified.add((path, hashlib.sha256(path.read_bytes()).hexdigest()))
    return (path, entry["sha256"]) in _verified


def fill(path: Path, entry: Entry, offset: int, blocks: Iterable[bytes]) -> None:
    """Keep the first `offset` bytes, and append `blocks`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not offset:
        path.unlink(missing_ok=True)
    digest = hashlib.sha256()
    with naming(path), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        file.truncate(offset)
        while block := file.read(BLOCK):
            digest.update(block)
        for block in blocks:
            file.write(block)
            digest.update(block)
            if file.tell() > entry["size"]:
                break
        file.flush()
        if entry["size"] >= BLOCK:
            os.fsync(file.fileno())
        size = file.tell()
    if size < entry["size"]:
        raise Failure(f"{entry['name']} was cut off at {size:,} of {entry['size']:,} bytes.")
    if digest.hexdigest() != entry["sha256"]:
        path.unlink()
        raise HashMismatch(
            f"{entry['name']} fails its hash: SHA-256 {digest.hexdigest()[:16]}..., "
            f"not {entry['sha256'][:16]}....",
            entry["name"],
        )
    path.chmod(0o555 if entry.get("executable") else 0o444)
    _verified.add((path, entry["sha256"]))
