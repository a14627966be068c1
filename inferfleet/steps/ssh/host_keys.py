"""Reads known_hosts, and adds to it.

pyinfra stops reading at a line that it does not understand, such as @cert-authority, and it skips
wildcards and the system's own file. It then takes a known host for a new one, whatever its key.
"""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from paramiko import HostKeys, PKey, SSHException
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey
from pyinfra import logger
from pyinfra.connectors.sshuserclient.client import get_host_keys

from inferfleet.errors import Failure, SettingError
from inferfleet.steps.ssh.config import matches

SYSTEM_FILE = "/etc/ssh/ssh_known_hosts"
_KRL_MAGIC = b"SSHKRL\n"


def load_host_key(files: tuple[str, ...], address: str, port: int) -> list[PKey]:
    """The host's known keys. They also go into the table of pyinfra's own client."""
    table, entries = _load(files)
    name = host_key_name(address, port)
    keys = [key for patterns, key in entries if _matches(name, patterns)]
    for key in keys:
        table.add(name, key.get_name(), key)
    return keys


def refuse_if_revoked(
    files: tuple[str, ...], revocations: str | None, name: str, key: PKey
) -> None:
    """By a @revoked line in `files`, or by the file that RevokedHostKeys names."""
    lines = ((path, *entry) for path in (SYSTEM_FILE, *files) for entry in _revoked_in(path))
    places = [path for path, patterns, one in lines if one == key and _matches(name, patterns)]
    if revocations and _is_listed(key, revocations):
        places.append(revocations)
    if places:
        raise Failure(
            f"Host key {key.fingerprint} of {name} is revoked in {places[0]}, so someone may have "
            "stolen it. Give the host a new key."
        )


@cache
def _revoked_in(path: str) -> list[tuple[list[str], PKey]]:
    text = ""
    # As ssh does, this passes over a file that it cannot read.
    with suppress(OSError):
        text = Path(path).read_text(errors="replace")
    lines = (line.split(maxsplit=1) for line in text.splitlines())
    return _entries(words[-1] for words in lines if words[:1] == ["@revoked"])


def _is_listed(key: PKey, path: str) -> bool:
    """The file holds a public key on each line, or is a KRL, which only OpenSSH can read."""
    try:
        if not (content := Path(path).read_bytes()).startswith(_KRL_MAGIC):
            lines = (line.split() for line in content.splitlines())
            return any(words[1:2] == [key.get_base64().encode()] for words in lines)
        with tempfile.NamedTemporaryFile("w") as public:
            print(key.get_name(), key.get_base64(), file=public, flush=True)
            argv = ["ssh-keygen", "-Q", "-f", path, public.name]
            return bool(subprocess.run(argv, capture_output=True, check=False).returncode)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}"
        raise Failure(f"RevokedHostKeys cannot be applied ({cause}). Put that right.") from None


def host_key_name(address: str, port: int) -> str:
    return address if port == 22 else f"[{address}]:{port}"


def record_host_key(files: tuple[str, ...], name: str, key: PKey) -> None:
    """In the first of `files`. As with ssh, one that cannot be written does not stop the login."""
    if files[0] == os.devnull:
        return
    _load(files)[1].append(([name], key))
    try:
        with open(files[0], "a") as file:
            file.write(f"{name} {key.get_name()} {key.get_base64()}\n")
        logger.warning("Added host key for %s to known_hosts", name)
    except OSError as error:
        logger.warning("The host key for %s is not added to %s: %s", name, files[0], error.strerror)


def _matches(name: str, patterns: list[str]) -> bool:
    return matches(name.lower(), (_unhashed(pattern, name).lower() for pattern in patterns))


def _unhashed(pattern: str, name: str) -> str:
    """The pattern with `name` in place of its hash. Any other pattern is returned as it is."""
    hashed = pattern.removeprefix("!")
    with suppress(ValueError, AssertionError):
        if hashed.startswith("|1|") and HostKeys.hash_host(name, hashed) == hashed:
            return pattern.replace(hashed, name)
    return pattern


@cache
def _load(files: tuple[str, ...]) -> tuple[HostKeys, list[tuple[list[str], PKey]]]:
    try:
        _make_appendable(Path(files[0]))
        paths = filter(os.path.isfile, [SYSTEM_FILE, *files])
        lines = "\n".join(Path(path).read_text(errors="replace") for path in paths).splitlines()
    except OSError as error:
        message = f"cannot use {error.filename} for host keys: {error.strerror}."
        raise SettingError(message, "known_hosts") from None
    logger.disabled = True
    try:
        return get_host_keys(files), _entries(lines)
    finally:
        logger.disabled = False


def _make_appendable(file: Path) -> None:
    """A file that does not end its last line would have the next key joined to it."""
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
    elif os.access(file, os.W_OK) and file.read_bytes()[-1:] not in (b"", b"\n"):
        with file.open("a") as end:
            end.write("\n")


def _entries(lines: Iterable[str]) -> list[tuple[list[str], PKey]]:
    """The host patterns and the key of each line. Comments, markers and bad lines are skipped."""
    entries = []
    for line in (" ".join(line.split()) for line in lines):
        with suppress(InvalidHostKey, SSHException, ValueError):
            if not line.startswith(("#", "@")) and (entry := HostKeyEntry.from_line(line)):
                entries.append((entry.hostnames, entry.key))
    return entries
