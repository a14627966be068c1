"""A command that a file would run, and the notes on what an import leaves out."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# A value that only running the file would tell stands in text between two private-use characters.
_UNKNOWN = re.compile("\ue000(\\w*)\ue001")


def unknown(name: str = "") -> str:
    """`name` is the variable for `--set` to give, if there is one."""
    return f"\ue000{name}\ue001"


def unknowns(text: str) -> list[str]:
    return _UNKNOWN.findall(text)


def shown(text: str) -> str:
    return _UNKNOWN.sub(lambda found: f"${found[1] or '(...)'}", text)


def path_from(folder: str, path: str) -> str:
    """One that begins with an unknown is taken to be absolute."""
    is_whole = path.startswith("/") or _UNKNOWN.match(path)
    return posixpath.normpath(path if is_whole else posixpath.join(folder, path))


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    # Its file and line, or its host.
    place: str
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str = unknown("PWD")
    # What decides whether it runs at all, as unknown() writes it.
    depends_on: str = ""


@dataclass
class Notes:
    # Each text, with the places that it is about.
    places: dict[str, list[str]] = field(default_factory=dict)

    def add(self, place: str, text: str) -> None:
        self.places.setdefault(shown(text), []).append(place)

    def lines(self) -> list[str]:
        return [f"{', '.join(dict.fromkeys(some))}: {text}" for text, some in self.places.items()]
