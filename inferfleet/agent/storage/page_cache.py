"""Reads a model into the page cache, so that the start which follows need not wait for a disk."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.rpc import wire
from inferfleet.probe.files import read_text
from inferfleet.probe.host.models import walk
from inferfleet.probe.layout import Layout

# Of the memory that is to spare.
MOST_SHARE = 0.8
FILES_AT_ONCE = 4
BLOCK = 1 << 26


def read_ahead(layout: Layout, paths: list[str]) -> int:
    """Returns the bytes read: all, or none if they would push out what the old release uses."""
    files = [file for path in map(Path, paths) for file in _files(path)]
    size = sum(file.stat().st_size for file in files)
    if size > MOST_SHARE * spare_memory():
        return 0
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return sum(pool.map(_read, files))


def spare_memory() -> int:
    """Linux counts the weights that an engine has mapped as available."""
    kib = dict(re.findall(r"(?m)^(\w+): +(\d+)", read_text(Path("/proc/meminfo"))))
    return 1024 * (int(kib.get("MemAvailable", 0)) - int(kib.get("Mapped", 0)))


def _files(path: Path) -> list[Path]:
    found = (file for _, file in walk(path)) if path.is_dir() else [path]
    return [file for file in found if file.is_file()]


def _read(path: Path) -> int:
    done = 0
    with suppress(OSError), path.open("rb") as file, open(os.devnull, "wb") as nowhere:
        while not wire.hung_up.is_set() and (
            n := os.sendfile(nowhere.fileno(), file.fileno(), done, BLOCK)
        ):
            done += n
    return done
