"""Versions of engines and drivers, as numbers that compare."""

import re

Version = tuple[int, ...]


def parse_version(text: str) -> Version:
    """The leading numbers: 1.22.0-740 gives (1, 22, 0), and text without any gives ()."""
    match = re.match(r"v?(\d{1,9}(\.\d{1,9})*)", text)
    return tuple(map(int, match[1].split("."))) if match else ()


def is_release_of(version: str, wanted: str) -> bool:
    """Whether a package's version begins with `wanted`: 1.22.0-740.el9 with 1.22, but not 1.2."""
    # A loaded Gaudi module calls itself 1.22.0-4f2c1de, where a package has its build number.
    wanted = re.sub(r"-[0-9a-f]{7}$", "", wanted)
    return bool(re.match(rf"{re.escape(wanted)}($|[-.~+])", version))


def agree(one: str, other: str) -> bool:
    """Whether they are equal as far as both go, as 2.4 and 2.4.1 are."""
    first, second = parse_version(one), parse_version(other)
    return bool(first and second) and all(a == b for a, b in zip(first, second, strict=False))
