"""A host's login, from its variables in an inventory. No message repeats a variable's value."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from inferfleet.errors import SettingError
from inferfleet.fleet.schema.groups import Ssh
from inferfleet.fleet.schema.hosts import LOCAL, is_host_name

Variables = Mapping[str, Any]

# Of two names for one thing, Ansible takes the later.
_ADDRESS = ("ansible_host", "ansible_ssh_host")
_SSH_KEYS = {
    "user": ("ansible_user", "ansible_ssh_user"),
    "port": ("ansible_port", "ansible_ssh_port"),
    "key": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
}
_OVER_SSH = ("ssh", "smart", "paramiko", "paramiko_ssh")
# What is not carried over, each with the key of `ssh` that takes its place, and the advice.
_LEFT_OUT = {
    "(ssh_)?pass(word)?": ("key", "Log in with a key, and name it in ssh.key."),
    "(become|sudo)_pass(word)?": ("sudo_password", "Set ssh.sudo_password."),
    "(ssh_)?private_key": ("key", "Put the key in a file, and name that in ssh.key."),
    "(ssh_)?private_key_passphrase|ssh_pkcs11_provider": (None, "Load the key with ssh-add."),
    "ssh_((common_|extra_)?args|executable)|(ssh_)?host_key_checking|paramiko_.*": (
        None,
        "Put what is needed of it, such as a ProxyJump, in ~/.ssh/config.",
    ),
    "become_(method|user|exe|flags)": (None, "inferfleet becomes root with plain sudo."),
}
_AS_WE_DO = {"ansible_become_method": "sudo", "ansible_become_user": "root"}


def name_in_fleet(host: str, variables: Variables) -> str:
    """Only by the name @local is a host reached without SSH."""
    connection = _text(host, variables, ("ansible_connection",)) or "ssh"
    connection = re.sub(r"^ansible\.(builtin|legacy)\.", "", connection)
    if connection not in ("local", *_OVER_SSH):
        message = f"the ansible_connection of {host} is neither ssh nor local. "
        raise SettingError(f"{message}Name a group without that host.")
    if not is_host_name(host):
        raise SettingError(f'"{host[:60]}" is not a host name. Rename it in the inventory.')
    return LOCAL if connection == "local" else host


def address_of(host: str, variables: Variables) -> str:
    address = _text(host, variables, _ADDRESS) or host
    if not is_host_name(address):
        message = f"the ansible_host of {host} is not a host name or an address. "
        raise SettingError(f"{message}Correct it in the inventory.")
    return address


def login_of(host: str, variables: Variables, own: Ssh, folder: Path) -> Ssh:
    """What the inventory adds to the fleet file's `own`."""
    given = {
        key: _text(host, variables, names, f", or set ssh.{key}")
        for key, names in _SSH_KEYS.items()
        if getattr(own, key) is None
    }
    try:
        return Ssh.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        name = _SSH_KEYS[str(error.errors()[0]["loc"][0])][0]
        raise SettingError(f"the {name} of {host} is not valid. Correct it.") from None


def left_out(variables: Variables, own: Ssh) -> Iterator[tuple[str, str]]:
    """Each variable of a login that has no effect here, with advice."""
    for name, value in variables.items():
        for pattern, (key, advice) in _LEFT_OUT.items():
            is_met = (key and getattr(own, key)) or _AS_WE_DO.get(name) == value
            if re.fullmatch(f"ansible_({pattern})", name) and not is_met:
                yield name, advice


def _text(host: str, variables: Variables, names: tuple[str, ...], other: str = "") -> str | None:
    if not (name := next((name for name in reversed(names) if name in variables), None)):
        return None
    value = variables[name]
    if isinstance(value, dict) and "__ansible_vault" in value:
        cause = "is in a vault, which inferfleet does not open"
    elif not isinstance(value, str | int) or not str(value).isprintable():
        cause = "is not a line of text"
    elif re.search(r"\{[{%#]", str(value)):
        cause = "is a Jinja template, which only a playbook fills in"
    else:
        return str(value)
    raise SettingError(f"the {name} of {host} {cause}. Write it out in the inventory{other}.")
