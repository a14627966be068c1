"""What a wheel's name says: which package it is, and where it can run."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from inferfleet.errors import SettingError
from inferfleet.fleet import Runtime
from inferfleet.fleet.lock import Blob, Target
from inferfleet.fleet.versions import parse_version

KEYS = ("runtime", "wheels")
# An image's own is not known before it is on a host. The vendors build on Ubuntu 22.04 or newer.
IMAGE_GLIBC = "2.35"

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
# The URL of a wheel that the controller builds: its source's, with what verifies that.
_BUILT = re.compile(r"(.+)#sha256=([0-9a-f]{64})&size=(\d+)")


def file_name(url: str) -> str:
    return unquote(urlsplit(url).path.rpartition("/")[2])


def built_url(source: Blob) -> str:
    return f"{source.url}#sha256={source.sha256}&size={source.size}"


def is_built(url: str | None) -> bool:
    return bool(_BUILT.fullmatch(url or ""))


def source_of(wheel: Blob) -> Blob:
    ((url, digest, size),) = _BUILT.findall(wheel.url or "")
    return Blob(name=file_name(url), size=int(size), sha256=digest, url=url)


def read_name(file: str) -> tuple[str, str, frozenset[tags.Tag]]:
    """The package, its version and the wheel's tags."""
    try:
        if not re.fullmatch(r"[\w.+!-]+", file):
            raise InvalidWheelFilename
        name, version, _, wheel_tags = parse_wheel_filename(file)
    except (InvalidWheelFilename, ValueError):
        message = f"{file} is not named as a wheel is, NAME-VERSION-PYTHON-ABI-PLATFORM.whl. "
        raise SettingError(f"{message}Give it back the name it was built with.", *KEYS) from None
    return name, str(version), wheel_tags


def python_for(runtime: Runtime, target: Target, files: Iterable[str]) -> str:
    """The Python that a runtime's wheels will run on."""
    if python := runtime.python or (None if runtime.image else target.python):
        return python
    if len(built_for := {python for file in files for python in _pythons(file)}) == 1:
        return built_for.pop()
    whose = "the image's" if runtime.image else "the hosts'"
    raise SettingError(f'{whose} Python is not known. Name it, as in python: "3.12".', "runtime")


def rank(file: str, python: str, target: Target) -> int | None:
    """Lower for a closer fit; None for a wheel that cannot run there."""
    accepted = _accepted(python, target.arch, target.glibc)
    return min((accepted[tag] for tag in read_name(file)[2] if tag in accepted), default=None)


def check_wheels(files: Sequence[str], python: str, target: Target) -> None:
    for file in files:
        if rank(file, python, target) is not None:
            continue
        if able := [other for other in _pythons(file) if rank(file, other, target) is not None]:
            message = f"{file} is for Python {able[0]}, not {python}. "
            raise SettingError(f'{message}Set runtime.python: "{able[0]}", or rebuild it.', *KEYS)
        raise SettingError(
            f"{file} does not run on Python {python} on Linux {target.arch} with glibc "
            f"{target.glibc}. Get a wheel for that.",
            *KEYS,
        )


def check_distinct(files: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for file in files:
        if (name := read_name(file)[0]) in seen:
            message = f"{seen[name]} and {file} are both {name}. Keep one, or narrow the pattern."
            raise SettingError(message, *KEYS)
        seen[name] = file


def _pythons(file: str) -> list[str]:
    """Those that it was compiled for, if it runs on no other."""
    matches = (re.fullmatch(r"cp(3)(\d+)m?", tag.abi) for tag in read_name(file)[2])
    return sorted({".".join(match.groups()) for match in matches if match})


@cache
def _accepted(python: str, arch: str, glibc: str) -> dict[tags.Tag, int]:
    platforms = []
    for minor in range(parse_version(glibc)[1], 4, -1):
        names = filter(None, [f"manylinux_2_{minor}", _OLD_NAMES.get(minor)])
        platforms += [f"{name}_{arch}" for name in names]
    platforms.append(f"linux_{arch}")
    version, short = parse_version(python), "cp" + python.replace(".", "")
    ordered = [
        *tags.cpython_tags(version, [short], platforms),
        *tags.compatible_tags(version, short, platforms),
    ]
    return {tag: place for place, tag in reversed(list(enumerate(ordered)))}
