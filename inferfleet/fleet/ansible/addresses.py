"""The addresses that inventories give hosts.

Like ssh_config they hold for the whole process, so that a host's name is enough to reach it.
"""

from collections.abc import Mapping

_addresses: dict[str, str] = {}


def set_addresses(addresses: Mapping[str, str]) -> None:
    """Those of the fleet file that has just been loaded."""
    _addresses.clear()
    _addresses.update(addresses)


def ssh_name(host: str) -> str:
    """What to give `ssh` for that host, as Ansible would. ssh_config then applies to this."""
    return _addresses.get(host, host)
