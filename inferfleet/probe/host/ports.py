"""Which ports are taken, and whether nftables can and does close an engine's internal ones."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferfleet.probe.commands import ask
from inferfleet.probe.devices.usage import open_files
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import Layout, ServiceFolder

_LISTEN = "0A"


def listening_ports() -> list[int]:
    return sorted(set(_listeners().values()))


def port_owners(ports: Sequence[int]) -> dict[int, str]:
    """The process that listens on each, as far as this login may see."""
    if not ports:
        return {}
    sockets = {name: port for name, port in _listeners().items() if port in ports}
    owners: dict[int, str] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for name in (os.readlink(link) for link in (process / "fd").iterdir()):
                if name in sockets:
                    program = read_text(process / "comm").strip()
                    owners.setdefault(sockets[name], f"{program} (pid {process.name})")
    return owners


def held_ports(service: ServiceFolder, pids: Sequence[int]) -> list[int]:
    """Those that its engines, `pids`, and their workers listen on."""
    files = open_files(service, pids)
    return sorted({port for name, port in _listeners().items() if name in files})


def with_owner(problem: str, port: int) -> str:
    """Adds the process that holds the port, if one is known."""
    owner = port_owners([port]).get(port)
    return f"{problem} by {owner}" if owner else problem


def _listeners() -> dict[str, int]:
    """Each listening socket, as a process's link to it reads, with its port."""
    tables = (read_text(Path("/proc/net", name)).splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table)
    listening = (row for row in rows if row[3] == _LISTEN)
    return {f"socket:[{row[9]}]": int(row[1].rpartition(":")[2], 16) for row in listening}


def closable_ports(layout: Layout) -> str | None:
    """Tries the two kinds of rule in templates/close-ports.sh.j2, without adding them."""
    if layout.supervisor != "systemd":
        return None
    tree = "unified/" if os.path.isdir("/sys/fs/cgroup/unified") else ""
    if _accepts(f'socket cgroupv2 level 1 "{tree}system.slice" reject'):
        return "all ports"
    return "named ports" if _accepts("tcp dport 1 reject with tcp reset") else None


def _accepts(rule: str) -> bool:
    table = f"table inet inferfleet {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}"
    return bool(ask(["nft", "--check", table])["status"] == 0)


def is_exposed(service: ServiceFolder, running: Sequence[int]) -> bool:
    if not running or not service.manifest().get("closed_ports"):
        return False
    # Where ports are closed only if possible, a host that cannot is no fault.
    tables = ask(["nft", "list", "tables"]) if service.layout.supervisor == "systemd" else {}
    if tables.get("status") != 0:
        return bool(service.manifest()["closed_ports"] == "required")
    present = tables["output"].split()
    return any(service.firewall_table(replica) not in present for replica in running)
