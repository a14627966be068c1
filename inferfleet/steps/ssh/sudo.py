"""Becomes root on a host, with a password that travels on standard input alone.

pyinfra's own way puts it on a command line, where any user of the host can list it.
"""

import shlex
from collections.abc import Sequence
from typing import Any

from pyinfra.api import Host

from inferfleet.fleet.access import Access
from inferfleet.probe.files import exports

# Root is of use only with systemd; without either, the service lives in the user's own folder.
# The password comes twice. The first is tried by itself, or after a wrong one sudo would take what
# follows for further guesses, and lock the account.
_AS_ROOT = "; ".join(
    [
        "IFS= read -r password",
        'if [ "$(id -u)" -eq 0 ] || [ ! -d /run/systemd/system ]; then read -r _; exec "$@"; fi',
        'if sudo -n true 2>/dev/null; then read -r _; exec sudo -n "$@"; fi',
        'if [ -z "$password" ]; then read -r _; exec "$@"; fi',
        """said=$(printf '%s\\n' "$password" | sudo -S -k -p '' true 2>&1) && """
        """exec sudo -S -k -p '' "$@\"""",
        'echo "$said"',
        "echo 'sudo does not take the password. Check ssh.sudo_password, and the sudoers file.'",
        "exit 1",
    ]
)


def as_root(argv: Sequence[str]) -> str:
    """A command that reads the `opening`, and becomes `argv`: as root, where that can be."""
    return shlex.join(["sh", "-c", _AS_ROOT, "inferfleet", *argv])


def opening(host: Host, access: Access) -> str:
    return f"{access.sudo_password or host.state.config.SUDO_PASSWORD or ''}\n" * 2


def root_arguments(host: Host, access: Access) -> dict[str, Any]:
    """For a stock operation to run as root, and through the proxy."""
    shell = ["sh", "-c", 'eval "$(cat)"; exec sh "$@"', "sh"]
    text = opening(host, access) + exports(access.proxy)
    as_is = {"_sudo": False, "_su_user": None, "_doas": False, "_dzdo": False}
    return as_is | {"_shell_executable": as_root(shell), "_stdin": text}
