"""An inventory, as ansible-inventory lists it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferfleet.errors import SettingError, suggest

PROGRAM = "ansible-inventory"
PATIENCE = 60

_PLUGINS = {".ini": "ini", ".json": "yaml", ".yaml": "yaml", ".yml": "yaml"}
_SETTINGS = {
    # Otherwise it exits with 0 on a file that it cannot parse.
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    # Otherwise a group's variables are not among those of its hosts.
    "ANSIBLE_INVENTORY_EXPORT": "false",
    "ANSIBLE_VERBOSITY": "0",
}


@dataclass(frozen=True, repr=False)
class Listing:
    """The variables may hold secrets."""

    path: Path
    groups: Mapping[str, Mapping[str, list[str]]]
    variables: Mapping[str, Mapping[str, Any]]
    warnings: tuple[str, ...] = ()

    def hosts_of(self, group: str) -> list[str]:
        """In Ansible's order: the group's own, then those of its children, level by level."""
        # An empty group is only named by its parent.
        children = (child for one in self.groups.values() for child in one.get("children", ()))
        if group not in (known := sorted({*self.groups, *children})):
            message = f'{self.path} has no group "{group}". {suggest(group, known[:50])}'
            raise SettingError(message, "group")
        names = [group]
        for name in names:
            names += [c for c in self.groups.get(name, {}).get("children", ()) if c not in names]
        hosts = (host for name in names for host in self.groups.get(name, {}).get("hosts", ()))
        return [*dict.fromkeys(map(_plain, hosts))]

    def variables_of(self, host: str) -> dict[str, Any]:
        given = self.variables.get(host, {})
        return {name: _plain(value) for name, value in given.items() if value not in (None, "")}


def read_listing(path: Path, folder: Path) -> Listing:
    """`folder` is where Ansible looks for its ansible.cfg."""
    if "," in str(path):
        raise SettingError(f"Ansible takes {path} for a list of hosts. Remove its comma.", "file")
    _refuse_scripts(path)
    done = _run(path, folder)
    # Its own words are never repeated, as they quote the file, and so perhaps a password.
    see = f"To see why, run {shlex.join([PROGRAM, '-i', str(path), '--graph', '--vars'])}"
    if done.returncode and re.search(r"(?i)decrypt|vault (secret|password)", done.stderr):
        message = f"{path} or its variables are in a vault that Ansible cannot open. "
        raise SettingError(f"{message}Set ANSIBLE_VAULT_PASSWORD_FILE.", "file")
    try:
        groups = {} if done.returncode else json.loads(done.stdout)
        variables = groups.pop("_meta")["hostvars"]
    except (ValueError, KeyError):
        raise SettingError(f"Ansible cannot read {path}. {see}", "file") from None
    skips = "Skipping" in done.stderr
    return Listing(path, groups, variables, (f"Ansible skips a part of {path}. {see}",) * skips)


def _refuse_scripts(path: Path) -> None:
    """Ansible is told to run none, and might take its lines for hosts instead."""
    if not os.path.isfile(path):
        raise SettingError(f"{path} is not a file. Paths start at the fleet file.", "file")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}.", "file") from None
    if start.startswith((b"#!", b"\x7fELF")):
        message = f"{path} is a program, which inferfleet does not run. Save its hosts with "
        raise SettingError(f"{message}{PROGRAM} --list --yaml, and name that file.", "file")


def _run(path: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    # The extra puts it beside this Python, which need not be on PATH.
    program = shutil.which(PROGRAM) or shutil.which(PROGRAM, path=Path(sys.executable).parent)
    if not program:
        raise SettingError(
            f"reading this requires {PROGRAM}. Run pip install 'inferfleet[ansible]'."
        )
    # Without the plugins `script` and `auto`, it runs no inventory and asks no cloud.
    plugins = {"ANSIBLE_INVENTORY_ENABLED": _PLUGINS.get(path.suffix, "yaml,ini")}
    try:
        return subprocess.run(
            [os.path.abspath(program), f"--inventory={path}", "--list"],
            cwd=folder,
            env={**os.environ, **_SETTINGS, **plugins},
            # With no terminal either, it cannot wait for a vault's password.
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        message = f"{PROGRAM} has not read {path} in {PATIENCE:g} s. Run it by hand to see why."
        raise SettingError(message) from None
    except OSError as error:
        raise SettingError(f"cannot run {program}: {error.strerror}. Install it again.") from None


def _plain(value: Any) -> Any:
    """Text that Ansible would not template comes in a mapping."""
    return value.get("__ansible_unsafe", value) if isinstance(value, dict) else value
