"""Errors that are shown to the operator as a message, never as a traceback."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from inferfleet.probe.errors import Failure

__all__ = [
    "Failure",
    "KeyPath",
    "Problem",
    "SettingError",
    "SettingWarning",
    "check_choice",
    "counted",
    "one_of",
    "suggest",
]

KeyPath = tuple[str | int, ...]
# A setting that may not do what the user hopes, and the warning about it.
SettingWarning = tuple[KeyPath, str]


class SettingError(ValueError):
    """A fault in one setting. Whoever holds the fleet file adds the file and the line."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys: KeyPath = keys
        # Found in the same pass, so that all can be put right at once.
        self.others: list[SettingError] = []


@dataclass(frozen=True)
class Problem:
    """Something that `check` finds on a host. An error stops `serve`; a warning does not."""

    check: str
    cause: str
    fix: str
    is_error: bool = True
    # The one card that it is about. An error then means that no replica can use the card.
    card: int | None = None

    @classmethod
    def of(cls, check: str, message: str, is_error: bool = True) -> "Problem":
        """From a message that ends with its fix, as ours do."""
        parts = re.fullmatch(r"(?s)(.*(?:\. |\n))([A-Z].*)", message)
        cause, fix = parts.groups() if parts else (message, "")
        return cls(check, cause.removesuffix(" "), fix, is_error)

    @property
    def severity(self) -> str:
        return "error" if self.is_error else "warning"

    def __str__(self) -> str:
        return (self.cause + ("" if self.cause.endswith("\n") else " ") + self.fix).strip()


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


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
