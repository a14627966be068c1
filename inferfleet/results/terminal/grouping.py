"""Keeps output short for a large fleet: what hosts have in common is said once."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, TypeVar

from inferfleet.fleet.schema.hosts import fold_hosts

T = TypeVar("T")

# Up to so many hosts, each gets lines and rows of its own.
FEW_HOSTS = 10
MAX_NAMED_HOSTS = 5

_WORD = re.compile(r"(?:\x1b\[[0-9;]*m)|([\w@](?:[\w.:-]*\w)?)")
_OWN_NAME = "\ufffc"
_PADDING = re.compile(r"(?<=\]) +")
# Figures in which equal hosts still differ.
_FIGURE = re.compile(r"((?<![\w.])[+-]?\d[\d,]*(?:\.\d+)?(?= tokens/s| requests| s\)|%\)|/\d))")


def name_hosts(hosts: Sequence[str], crowded: bool = False) -> str:
    """By ranges, if they are many or part of a crowd."""
    folds = len(hosts) > (MAX_NAMED_HOSTS if crowded else FEW_HOSTS)
    ranges = fold_hosts(hosts) if folds else [(host, 1) for host in hosts]
    more = sum(count for _, count in ranges[MAX_NAMED_HOSTS:])
    named = ", ".join(text for text, _ in ranges[:MAX_NAMED_HOSTS])
    return named + (f" and {more} more" if more else "")


def without_name(text: str, host: str) -> str:
    """So that it equals what is said of other hosts, as in "no route to node7"."""
    return _WORD.sub(lambda word: _OWN_NAME if word[1] == host else word[0], text)


def with_name(text: str, hosts: Sequence[str]) -> str:
    return text.replace(_OWN_NAME, "HOST" if hosts[1:] else hosts[0])


def alike(rows: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order of each group's first row."""
    groups: dict[Hashable, list[T]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def spread(
    values: Collection[T], show: Callable[[T], str], by: Callable[[Any], float] = float
) -> str:
    """From the least to the greatest; a dash if there is none."""
    ends = [show(end(values, key=by)) for end in (min, max)] if values else ["-"]
    return " to ".join(dict.fromkeys(ends))


@dataclass
class HeldLines:
    """Lines of a log that wait for other hosts to say the same."""

    hosts: Sequence[str]
    # By the text around the host's name and the figures: each host with its figures.
    _said: dict[tuple[str, ...], dict[str, list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._places = {host: place for place, host in enumerate(self.hosts)}

    def hold(self, line: str) -> bool:
        """False for a line that is not about one host."""
        named = [word for word in _WORD.finditer(line) if word[1] in self._places]
        is_own = named and line[: named[0].start()].rstrip().endswith(("[", "\x1b[1m", " for"))
        if not is_own:
            return False
        host, before, after = named[0][1], line[: named[0].start()], line[named[0].end() :]
        parts = _FIGURE.split(without_name(_PADDING.sub(" ", after, count=1), host))
        self._said.setdefault((before, *parts[::2]), {})[host] = parts[1::2]
        return True

    def release(self, goes_on: bool = False) -> Iterator[str]:
        """If the step `goes_on`, the lines of hosts that lag behind keep this order."""
        said, self._said = self._said, {key: {} for key in self._said if goes_on}
        for (before, first, *texts), figures in filter(itemgetter(1), said.items()):
            hosts = sorted(figures, key=self._places.__getitem__)
            columns = (spread(one, str, _number) for one in zip(*figures.values(), strict=True))
            after = first + "".join(map(str.__add__, columns, texts))
            yield before + name_hosts(hosts, crowded=True) + with_name(after, hosts)


def _number(text: str) -> float:
    return float(text.replace(",", ""))
