"""Looks into a model's folder, on a host or on the controller. No weights are read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

INDEX_SUFFIX = ".index.json"
MAX_TEXT_BYTES = 8 << 20
MAX_INDEX_BYTES = 256 << 20
# Git LFS's specification keeps a pointer below this size.
MAX_POINTER_BYTES = 1024

_POINTER = b"version https://git-lfs.github.com/spec/"
_SHARD = re.compile(rb'"([^"\\]+\.(?:safetensors|bin))"\s*[,}]')


def describe_model(path: Path) -> dict[str, Any]:
    """The fields of the plan's `ModelFolder`. One file is described with its siblings."""
    folder = path if path.is_dir() else path.parent
    files = dict(walk(path)) if path.is_dir() else _shards_beside(path)
    whole = {name: file for name, file in files.items() if os.path.isfile(file)}
    indexes = (name for name in whole if name.endswith(INDEX_SUFFIX))
    links = {name: hops for name in whole if (hops := _hops(folder, name))}
    links_hold = all(os.path.exists(hops[-1]) for hops in links.values())
    return {
        "sizes": {name: file.stat().st_size for name, file in whole.items()},
        "config": small_text(path / "config.json"),
        "indexes": {name: shards_of(whole[name]) for name in indexes},
        "pointers": [name for name, file in whole.items() if _is_pointer(file)],
        "broken_links": [name for name, file in files.items() if not os.path.exists(file)],
        "links": links,
        "real_path": None if links_hold else os.path.realpath(path),
    }


def walk(path: Path) -> Iterator[tuple[str, Path]]:
    """All below `path` that is no folder, each with its name from there.

    Hidden files and bytecode are left out: download tools and Python leave them lying about.
    """
    visited = set()
    for folder, folders, names in os.walk(path, followlinks=True):
        visited.add(os.path.realpath(folder))
        folders[:] = [
            name
            for name in sorted(folders)
            if _is_content(name) and os.path.realpath(Path(folder, name)) not in visited
        ]
        for file in (Path(folder, name) for name in sorted(names) if _is_content(name)):
            yield file.relative_to(path).as_posix(), file


def shards_of(index: Path) -> list[str]:
    """The files that an index of weights names. It can list a million tensors, so it is scanned."""
    return sorted(set(map(os.fsdecode, _SHARD.findall(_head(index, MAX_INDEX_BYTES)))))


def small_text(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return file.read(MAX_TEXT_BYTES).decode(errors="replace")
    return None


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"


def _shards_beside(file: Path) -> dict[str, Path]:
    pattern = re.sub(r"\\-\d{5}\\-of", r"-[0-9]{5}-of", re.escape(file.name))
    with suppress(OSError):
        names = (name for name in os.listdir(file.parent) if re.fullmatch(pattern, name))
        return {name: file.with_name(name) for name in sorted(names)}
    return {}


def _head(file: Path, size: int) -> bytes:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(min(size, file.stat().st_size))
    return b""


def _is_pointer(file: Path) -> bool:
    return file.stat().st_size < MAX_POINTER_BYTES and _head(file, len(_POINTER)) == _POINTER


def _hops(folder: Path, name: str) -> list[str]:
    """Each path that links lead through, as a container that has only `folder` would read them."""
    hops: list[str] = []
    path = str(folder)
    for part in name.split("/"):
        path = os.path.join(path, part)
        while os.path.islink(path) and path not in hops[:-1]:
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
            hops.append(path)
    return hops
