"""Asks a gateway's HAProxy how it is doing, and finds the addresses that join it to its hosts."""

from __future__ import annotations

import csv
import json
import re
import socket
import time
from contextlib import suppress
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.files import digest_of, read_json, read_text
from inferfleet.probe.layout import GatewayFolder, Layout
from inferfleet.probe.service.endpoint import Endpoint, authority, is_healthy, replica_tls
from inferfleet.probe.service.supervisors import unit_state

PATIENCE, KNOCK_SECONDS = 5, 1
# HAProxy's words for a check that is not configured, has yet to run, or has found nobody.
_UNHEARD = re.compile("^$|INI|L4CON|TOUT|SOCKERR")


def tell(gateway: GatewayFolder, command: str) -> str:
    """The reply of HAProxy's master process; empty if there is none."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as master:
        master.settimeout(PATIENCE)
        master.connect(str(gateway.sockets / "master"))
        master.sendall(command.encode() + b"\n")
        master.shutdown(socket.SHUT_WR)
        return master.makefile(errors="replace").read()
    return ""


def workers(gateway: GatewayFolder) -> list[int]:
    """The present one first. After a reload, older ones live until their last stream has ended."""
    return [int(pid) for pid in re.findall(r"(?m)^(\d+)\s+worker\b", tell(gateway, "show proc"))]


def servers(gateway: GatewayFolder, worker: int) -> dict[str, dict[str, str]]:
    """Its statistics of each replica, by BACKEND/SERVER."""
    rows = csv.DictReader(tell(gateway, f"@!{worker} show stat -1 4 -1").splitlines())
    replicas = (row for row in rows if ":" in (row.get("svname") or ""))
    return {f"{row['# pxname']}/{row['svname']}": row for row in replicas}


def running_layout(gateway: GatewayFolder) -> str | None:
    """Which configuration the present worker has loaded, by the name that we gave it."""
    match = re.search(r"(?mi)^description: (\w+)", tell(gateway, "@1 show info"))
    return match[1] if match else None


def describe_gateway(gateway: GatewayFolder) -> dict[str, Any]:
    state, present = unit_state(gateway.unit), workers(gateway)[:1]
    files = [path for path in (gateway.lua_file, *gateway.address_files) if path.exists()]
    return {
        "record": read_json(gateway.record_file) or None,
        "running": state.running,
        "enabled": state.enabled,
        "config": read_text(gateway.config_file),
        "unit": read_text(gateway.unit_file),
        "layout": running_layout(gateway),
        "keys": list(gateway.keys()),
        "certificates": _certificates(gateway),
        "servers": {n: row["status"] for w in present for n, row in servers(gateway, w).items()},
        "files": {str(path): read_text(path) for path in files},
        "keepalived_runs": keepalived_runs(gateway),
    }


def keepalived_runs(gateway: GatewayFolder) -> bool:
    state = gateway.address_unit_file.exists() and unit_state(gateway.address_unit)
    return bool(state and state.running and state.enabled)


def gateway_secrets(layout: Layout, name: str, tls: str | None) -> tuple[list[str], str]:
    """The engines' keys and a certificate, for another host of the gateway that lacks them."""
    gateway = layout.gateway(name)
    return list(gateway.keys().values()), read_text(gateway.certificate(tls)) if tls else ""


def _certificates(gateway: GatewayFolder) -> list[str]:
    """Those whose content still gives their name, as plan/ids.py makes it."""
    files = {path.stem.partition("-")[2]: path for path in gateway.path.glob("tls-*.pem")}
    digests = {name: digest_of(json.dumps(read_text(path))) for name, path in files.items()}
    return [name for name, digest in digests.items() if digest.startswith(name)]


def streams(layout: Layout, name: str, server: str) -> int:
    """Requests under way at the servers whose names begin with `server`, in all workers.

    A worker that a reload has replaced takes no orders, and each of its connections may bring one
    more request. So while it lives with such a server open, it counts as one at least. So
    does one that lists no servers, as in HAProxy 2.4, where a replaced worker shows none.
    A shared gateway's replaced workers pass such requests to the present one.
    """
    gateway, count = layout.gateway(name), 0
    hands_over = gateway.lua_file.exists()
    for age, worker in enumerate(workers(gateway)):
        listed = servers(gateway, worker).values()
        rows = [row for row in listed if row["svname"].startswith(server)]
        is_open = any(not row["status"].startswith("MAINT") for row in rows)
        may_send = age > 0 and ((is_open and not hands_over) or not listed)
        count += max(sum(int(row["scur"] or 0) for row in rows), int(may_send))
    return count


def unheard_watchdogs(layout: Layout, name: str, hosts: list[str]) -> list[str]:
    """Those of `hosts`, named as in `streams`, that HAProxy cannot ask. Both may be starting."""
    gateway, end = layout.gateway(name), time.monotonic() + PATIENCE
    while True:
        rows = [row for worker in workers(gateway)[:1] for row in servers(gateway, worker).values()]
        silent = [row["svname"] for row in rows if _UNHEARD.search(row.get("agent_status", ""))]
        unheard = [host for host in hosts if any(server.startswith(host) for server in silent)]
        if not unheard or time.monotonic() > end:
            return unheard
        time.sleep(0.05)


def routes(layout: Layout, names: list[str], family: int) -> dict[str, tuple[str, str] | None]:
    """For each host that this one has a route to, its address and the one it would see of ours."""
    found: dict[str, tuple[str, str] | None] = dict.fromkeys(names)
    version = socket.AF_INET6 if family == 6 else socket.AF_INET
    for name in names:
        # Connecting a datagram socket sends nothing.
        with suppress(OSError, UnicodeError), socket.socket(version, socket.SOCK_DGRAM) as probe:
            probe.connect((name, 9))
            found[name] = probe.getpeername()[0], probe.getsockname()[0]
    return found


def knock(layout: Layout, address: str, port: int) -> str | None:
    """What a connection meets: "open", "closed", or None if no machine answers."""
    try:
        socket.create_connection((address, port), KNOCK_SECONDS).close()
    except OSError as error:
        return "closed" if isinstance(error, ConnectionRefusedError) else None
    return "open"


def require_reach(layout: Layout, name: str, member: dict[str, Any], key: str | None) -> None:
    """Ask each of a host's replicas as the gateway's health check will. `key` may be new."""
    key = layout.gateway(name).keys().get(member["key"], key) if member["key"] else None
    tls = replica_tls() if member.get("tls") else None
    for port in member["ports"]:
        if not is_healthy(Endpoint(member["address"], port, member["health_route"], key, tls=tls)):
            raise Failure(
                f"the gateway gets no answer from {authority(member['address'], port)}. Open that "
                "port to it, or name the network that joins them in gateway.network."
            )
