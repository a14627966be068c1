"""Fills pyinfra's table of host keys before it connects.

By itself it stops reading known_hosts at a line that it does not understand, such as
@cert-authority, and it skips wildcards and the system's own file. It then takes a known host for
a new one, whatever its key.
"""

import os
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from paramiko import HostKeys, PKey, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey
from pyinfra import logger
from pyinfra.connectors.sshuserclient.client import get_host_keys

from inferfleet.errors import SettingError

SYSTEM_FILE = "/etc/ssh/ssh_known_hosts"


def load_host_key(files: tuple[str, ...], address: str, port: int) -> None:
    """`files` are those that pyinfra will ask for, and it adds new hosts to the first."""
    table, entries = _load(files)
    name = address if port == 22 else f"[{address}]:{port}"
    for patterns, key in entries:
        if _matches(name, patterns):
            table.add(name, key.get_name(), key)


def _matches(name: str, patterns: list[str]) -> bool:
    def matches(pattern: str) -> bool:
        # Only * and ? are wildcards: brackets enclose an address that has a port.
        return fnmatchcase(name.lower(), pattern.lower().replace("[", "[[]"))

    excluded = any(matches(pattern[1:]) for pattern in patterns if pattern.startswith("!"))
    return not excluded and any(map(matches, patterns))


@cache
def _load(files: tuple[str, ...]) -> tuple[HostKeys, list[tuple[list[str], PKey]]]:
    try:
        _make_appendable(Path(files[0]))
        paths = filter(os.path.isfile, [SYSTEM_FILE, *files])
        lines = "\n".join(Path(path).read_text(errors="replace") for path in paths).splitlines()
    except OSError as error:
        message = f"cannot use {error.filename} for host keys: {error.strerror}."
        raise SettingError(message, "known_hosts") from None
    entries = list(filter(None, map(_entry, lines)))
    logger.disabled = True
    try:
        table: HostKeys = get_host_keys(files)
    finally:
        logger.disabled = False
    table.clear()
    for names, key in entries:
        for name in names:
            table.add(name, key.get_name(), key)
    return table, entries


def _make_appendable(file: Path) -> None:
    """pyinfra neither creates the file nor looks at how it ends."""
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
    elif os.access(file, os.W_OK) and file.read_bytes()[-1:] not in (b"", b"\n"):
        with file.open("a") as end:
            end.write("\n")


def _entry(line: str) -> tuple[list[str], PKey] | None:
    if line.lstrip().startswith(("#", "@")):
        return None
    try:
        entry = HostKeyEntry.from_line(" ".join(line.split()))
    except (InvalidHostKey, SSHException, ValueError):
        return None
    return (entry.hostnames, entry.key) if entry else None
