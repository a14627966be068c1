"""Errors that are shown to the operator as a message, never as a traceback."""

import difflib
from collections.abc import Iterable

from inferfleet.probe.errors import Failure

__all__ = ["Doubt", "Failure", "KeyPath", "SettingError", "check_choice", "one_of", "suggest"]

KeyPath = tuple[str | int, ...]
# A setting that may not do what the user hopes, and the warning about it.
Doubt = tuple[KeyPath, str]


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


def check_choice(name: str, valid: Iterable[str], key: str) -> None:
    if name not in valid:
        raise SettingError(f'"{name}" is not supported. {suggest(name, valid)}', key)


def one_of(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
