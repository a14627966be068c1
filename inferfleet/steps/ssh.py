"""SSH settings for pyinfra, and the ways in which it would trust a host that ssh would not."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey
from pyinfra import logger
from pyinfra.api import Host
from pyinfra.api.exceptions import ConnectError
from pyinfra.connectors.sshuserclient.client import get_host_keys, get_ssh_config

from inferfleet.errors import SettingError
from inferfleet.fleet import Ssh
from inferfleet.steps.link import LinkLost

DEFAULT_KNOWN_HOSTS = "~/.ssh/known_hosts"


def host_data(name: str, ssh: Ssh) -> dict[str, Any]:
    if ssh.key and not ssh.key.is_file():
        raise SettingError(f"{ssh.key} is not a file. Paths start at the fleet file.", "key")
    config = _config(name)
    named = config.get("userknownhostsfile", DEFAULT_KNOWN_HOSTS).split()
    files = [str(ssh.known_hosts)] if ssh.known_hosts else named
    _load_known_hosts(tuple(map(os.path.expanduser, files)))
    # pyinfra's own default would override a strict ssh_config.
    strict = config.get("stricthostkeychecking", "").lower() in ("yes", "true")
    data = {
        "ssh_user": ssh.user,
        "ssh_port": ssh.port,
        "ssh_key": ssh.key and str(ssh.key),
        "ssh_known_hosts_file": ssh.known_hosts and str(ssh.known_hosts),
        "ssh_strict_host_key_checking": "yes" if strict else "accept-new",
    }
    return {key: value for key, value in data.items() if value}


def address_of(name: str) -> str:
    return str(_config(name).get("hostname", name))


def transport_of(host: Host) -> paramiko.Transport:
    client = getattr(host.connector, "client", None)
    transport: paramiko.Transport | None = client and client.get_transport()
    if transport is None or not transport.is_active():
        raise LinkLost("the connection was lost, and the host does not answer again.")
    return transport


def reconnect(host: Host) -> None:
    """pyinfra never does this by itself. A failure shows when the transport is next used."""
    if client := getattr(host.connector, "client", None):
        client.close()
    host.connector.disconnect()
    try:
        host.connector.connect()
    except ConnectError as error:
        logger.debug("Could not reconnect to %s: %s", host.name, error)


def _config(name: str) -> dict[str, str]:
    config = get_ssh_config(None)
    return dict(config.lookup(name)) if config else {}


@cache
def _load_known_hosts(files: tuple[str, ...]) -> None:
    """Fill pyinfra's table of host keys before it connects.

    It stops reading at a line that it does not understand, such as @cert-authority, and then
    takes every host below that line for new, whatever its key.
    """
    try:
        _make_appendable(Path(files[0]))
        texts = [Path(file).read_text(errors="replace") for file in files if os.path.isfile(file)]
    except OSError as error:
        message = f"cannot use {error.filename} for host keys: {error.strerror}."
        raise SettingError(message, "known_hosts") from None
    logger.disabled = True
    try:
        keys = get_host_keys(files)
    finally:
        logger.disabled = False
    keys.clear()
    for entry in filter(None, map(_entry, "\n".join(texts).splitlines())):
        for name in entry.hostnames:
            keys.add(name, entry.key.get_name(), entry.key)


def _make_appendable(file: Path) -> None:
    """pyinfra adds new hosts to the end of a file, which it does not create or look at first."""
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch(mode=0o600)
    elif os.access(file, os.W_OK) and file.read_bytes()[-1:] not in (b"", b"\n"):
        with file.open("a") as end:
            end.write("\n")


def _entry(line: str) -> Any:
    if line.lstrip().startswith(("#", "@")):
        return None
    try:
        return HostKeyEntry.from_line(" ".join(line.split()))
    except (InvalidHostKey, paramiko.SSHException, ValueError):
        return None
