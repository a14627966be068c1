"""Reads a host's files, any of which may be missing or damaged."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from inferfleet.probe.errors import Failure
from inferfleet.probe.masking import parse_exports
from inferfleet.probe.records import Manifest

# The newest `format` of a host's files that this version reads.
FORMAT = 1
_NEWER = {"gateway.json": 2}
# Also where damage has left a file in place of a folder, or the reverse.
NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_NONE = type(None)
# A file of one of these names is damaged unless these keys have values of these types.
_REQUIRED: dict[str, dict[str, Any]] = {
    "state.json": {"replicas": (int, _NONE), "started": (float, int, _NONE), "proof": (str, _NONE)},
    "release.json": {"bind": str, "ports": list, "key_variable": str},
    "proof.json": {"key": str, "release": str},
    "checkpoint.json": {"state": dict},
}


class NewerFormat(Failure):
    """A file that a later version of inferfleet has written."""


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def exports(variables: Mapping[str, str]) -> str:
    pairs = sorted(variables.items())
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in pairs)


def read_exports(path: Path) -> dict[str, str]:
    return parse_exports(read_text(path))


def finished_items(folder: Path) -> list[str]:
    """The names in `folder`, less those still being written, which start with a dot."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(name for name in names if not name.startswith("."))


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.part")


def link_name(link: Path) -> str | None:
    return Path(os.readlink(link)).name if link.is_symlink() else None


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except (*NO_SUCH_FILE, ProcessLookupError):
        return ""


def read_manifest(release: Path) -> Manifest:
    return cast(Manifest, read_json(release / "release.json"))


def read_json(path: Path) -> dict[str, Any]:
    """Empty when the file is missing or damaged, which makes the next deploy write it again.

    A file of a newer format is refused, so that nothing takes it for damaged and replaces it.
    """
    try:
        data = dict(json.loads(read_text(path)))
    except (ValueError, TypeError):
        return {}
    newest = _NEWER.get(path.name, FORMAT)
    if isinstance(found := data.get("format"), int) and found > newest:
        raise NewerFormat(
            f"{path} has format {found}, and this inferfleet reads only format {newest}. "
            "A newer version wrote it, so upgrade inferfleet."
        )
    required = _REQUIRED.get(path.name, {}).items()
    return data if all(isinstance(data.get(key), kind) for key, kind in required) else {}
