"""Lays a fleet file over the file that it `extends`."""

import os
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure, KeyPath
from inferfleet.fleet.parsing.document import Document, bare_flag, read_document

MAX_FILES = 8
# These say which fleet a file is. Inherited, they would let staging replace production.
_NOT_INHERITED = ("name", "adopt", "bundle")
# In these, as among groups, services and gateways, null takes an inherited entry away.
_BY_NAME = (("overrides",), ("keys",))
# The key that a mapping's short form gives.
_SHORT_FOR: dict[str | int, str] = {
    "accelerator": "kind",
    "gateway": "host",
    "inventory": "file",
    "proxy": "url",
    "repository": "url",
    "tls": "certificate",
}


def read_fleet_document(path: Path, children: tuple[Path, ...] = ()) -> Document:
    """With all that it inherits. `children` are the files that extend it."""
    document = read_document(path)
    if not isinstance(document.data, dict):
        raise Failure(document.message((), "expected a mapping with groups and services."))
    if (written := document.data.pop("extends", None)) is not None:
        chain = (*children, path.resolve())
        document.base = read_fleet_document(_base_path(document, written, chain), chain)
        inherited = {k: v for k, v in document.base.data.items() if k not in _NOT_INHERITED}
        document.data = _merged(inherited, document.data, ())
    return document


def _base_path(document: Document, written: Any, chain: tuple[Path, ...]) -> Path:
    if not isinstance(written, str):
        problem = "expected the path of one fleet file."
    elif not os.path.isfile(path := document.path.parent / os.path.expanduser(written)):
        problem = f"{path} is not a file. Paths start at the fleet file."
    elif path.resolve() in chain:
        problem = f"{path} extends itself through this key. Remove it."
    elif len(chain) == MAX_FILES:
        problem = f"at most {MAX_FILES} files may extend each other. Merge some."
    else:
        return path
    raise Failure(document.message(("extends",), problem))


def _merged(base: Any, own: Any, keys: KeyPath) -> Any:
    """Mappings are merged key by key. Anything else is replaced, and so is a secret."""
    if isinstance(base, str) and isinstance(own, dict) and keys[-1] in _SHORT_FOR:
        base = {_SHORT_FOR[keys[-1]]: base}
    if not (isinstance(base, dict) and isinstance(own, dict)) or _is_secret(own):
        return own
    if keys[-1:] == ("args",):
        # In the base's order, as the order of flags is part of a release.
        spelled = {bare_flag(flag): flag for flag in own}
        return {spelled.get(bare_flag(flag), flag): value for flag, value in base.items()} | own
    merged = base | {key: _merged(base.get(key), value, (*keys, key)) for key, value in own.items()}
    if keys in (("groups",), ("services",), ("gateways",)) or keys[-1:] in _BY_NAME:
        return {name: one for name, one in merged.items() if one is not None or name not in base}
    return merged


def _is_secret(mapping: dict[str, Any]) -> bool:
    return len(mapping) == 1 and isinstance(mapping.get("env", mapping.get("file")), str)
