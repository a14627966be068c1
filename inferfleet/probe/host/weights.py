"""Tells whether hosts hold the same weights, for a model that inferfleet has not delivered."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout

READERS = 8
BLOCK = 1 << 22


def stamp_weights(layout: Layout, folder: str, files: list[str]) -> dict[str, str]:
    """Equal on two hosts only for the very same files, as on a share."""
    stats = {name: os.stat(Path(folder, name)) for name in files}
    return {name: f"{s.st_ino}/{s.st_size}/{s.st_ctime_ns}" for name, s in stats.items()}


def hash_weights(layout: Layout, folder: str, files: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(READERS) as pool:
        return dict(zip(files, pool.map(_digest, [Path(folder, name) for name in files])))


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                digest.update(block)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}. Check the disk.") from None
    return digest.hexdigest()
