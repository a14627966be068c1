"""Errors that are shown to the operator as a message, never as a traceback."""

import difflib
from collections.abc import Iterable

from inferfleet.probe.errors import Failure

__all__ = ["Failure", "KeyPath", "SettingError", "suggest"]

KeyPath = tuple[str | int, ...]


class SettingError(ValueError):
    """A fault in one setting. Whoever holds the fleet file adds the file and the line."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys: KeyPath = keys


def suggest(name: str, valid: Iterable[str]) -> str:
    """Name the nearest valid choice, or all of them when none is near."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(name.lower(), choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(choices)}."
