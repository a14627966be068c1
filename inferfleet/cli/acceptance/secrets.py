"""Finds the secrets that a fleet file names, and those that it should not have written out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Secret, load_fleet
from inferfleet.fleet.extends import read_fleet_document
from inferfleet.fleet.secrets import read_secret

# A shorter value is more likely a setting, as in `eos-token: 2`, and would be masked everywhere.
MIN_GUESSED = 6

_NAME = "(?:key|token|secret|password|passwd|credentials?|login)"
_ASSIGNED = re.compile(rf"""(?i){_NAME}["']?(?:=|: ?| )["']?([^\s"']+)""")
_IN_URL = re.compile(r"://[^/\s:@]*:([^\s]*)@")


def secrets_of(fleet: Path) -> list[str]:
    named: list[str] = []
    guessed = [os.environ.get("HF_TOKEN", "")]
    with suppress(Failure):
        guessed += _written_out(read_fleet_document(fleet).data)
        file = load_fleet(fleet).fleet
        named += _named(file)
        logins = _named([group.proxy for group in file.groups.values()])
        named += [login.partition(":")[2] for login in logins]
    return [*named, *(text for text in guessed if len(text) >= MIN_GUESSED)]


def _named(value: Any) -> Iterator[str]:
    if isinstance(value, Secret):
        with suppress(SettingError):
            yield read_secret(value)
    elif isinstance(value, BaseModel | dict):
        yield from _named([*(value if isinstance(value, dict) else vars(value)).values()])
    elif isinstance(value, list):
        for item in value:
            yield from _named(item)


def _written_out(value: Any, name: Any = "") -> Iterator[str]:
    """A value's name is its key or, in a command, the word before it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _written_out(item, key)
    elif isinstance(value, list):
        for before, item in zip([name, *value], value, strict=False):
            yield from _written_out(item, before)
    elif isinstance(value, str):
        if isinstance(name, str) and re.fullmatch(rf"(?i)\S*{_NAME}", name):
            yield value
        yield from (*_ASSIGNED.findall(value), *_IN_URL.findall(value))
