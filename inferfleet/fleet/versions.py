"""Versions of engines and drivers, as numbers that compare."""

import re

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    """The leading numbers: 1.22.0-740 gives (1, 22, 0), and text without any gives ()."""
    match = re.match(r"v?(\d{1,9}(\.\d{1,9})*)", text)
    return tuple(map(int, match[1].split("."))) if match else ()


def agree(one: str, other: str) -> bool:
    """Whether they are equal as far as both go, as 2.4 and 2.4.1 are."""
    first, second = parse_version(one), parse_version(other)
    return bool(first and second) and all(a == b for a, b in zip(first, second, strict=False))
