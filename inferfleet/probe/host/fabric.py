"""The network over which the hosts of one replica, or of one gateway, talk."""

from __future__ import annotations

import array
import fcntl
import ipaddress
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.files import read_text
from inferfleet.probe.layout import Layout

PATIENCE = 5
LISTEN_SECONDS = 60
# Many frames of the largest MTU, so that a switch which drops them is found.
TRIAL_BYTES = 1 << 16
RDMA_DEVICES = Path("/sys/class/infiniband")

_SIOCGIFCONF = 0x8912
# struct ifreq on a 64-bit host: a name, and a sockaddr_in.
_ENTRY = struct.Struct("16s4x4s16x")


def describe_fabric(layout: Layout, network: str | None, peer: str) -> dict[str, Any] | None:
    """By the host's address in `network`, or else on its route to `peer`. None if it has none."""
    interfaces = _interfaces()
    wanted = ipaddress.ip_network(network or _source_toward(peer))
    address = next((one for one in interfaces if ipaddress.ip_address(one) in wanted), None)
    if not address or ipaddress.ip_address(address).is_loopback:
        return None
    return {
        "address": address,
        "interface": interfaces[address],
        "mtu": int(read_text(Path("/sys/class/net", interfaces[address], "mtu")) or 0),
        "rdma": active_rdma_ports(),
        "named_address": _named_address(),
    }


def place_beside(layout: Layout, address: str) -> dict[str, str] | None:
    """The host's own address and interface in the network that `address` is in, with no router."""
    for line in read_text(Path("/proc/net/route")).splitlines()[1:]:
        interface, start, router, *_, mask = line.split()[:8]
        start, router, mask = (
            socket.inet_ntoa(struct.pack("=I", int(word, 16))) for word in (start, router, mask)
        )
        network = ipaddress.ip_network(f"{start}/{mask}")
        if router != "0.0.0.0" or ipaddress.ip_address(address) not in network:
            continue
        for own, name in _interfaces().items():
            if name == interface and own != address and ipaddress.ip_address(own) in network:
                return {"address": own, "interface": interface}
    return None


def active_rdma_ports() -> list[str]:
    """NCCL cannot mix the two kinds, so InfiniBand goes before RoCE."""
    ports = sorted(RDMA_DEVICES.glob("*/ports/*"))
    active = [port for port in ports if read_text(port / "state").split()[1:] == ["ACTIVE"]]
    native = [port for port in active if read_text(port / "link_layer").strip() == "InfiniBand"]
    return [f"{port.parent.parent.name}:{port.name}" for port in native or active]


def free_port(layout: Layout) -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def await_peers(layout: Layout, address: str, peers: list[str]) -> int:
    """Listen on a random port, as engines do, until each of `peers` has tried it."""
    server, waiting = socket.create_server((address, 0), backlog=len(peers)), set(peers)
    server.settimeout(LISTEN_SECONDS)

    def echo() -> None:
        with server, suppress(OSError):
            while waiting:
                client, (source, _) = server.accept()
                with client, suppress(OSError):
                    if source in waiting:
                        waiting.remove(source)
                        client.settimeout(PATIENCE)
                        client.sendall(client.makefile("rb").read(TRIAL_BYTES))

    port = server.getsockname()[1]
    threading.Thread(target=echo, daemon=True).start()
    return int(port)


def try_peer(layout: Layout, source: str, address: str, port: int) -> str | None:
    """What goes wrong: "connect", "carry" or nothing."""
    try:
        connection = socket.create_connection((address, port), PATIENCE, (source, 0))
    except OSError:
        return "connect"
    with connection, suppress(OSError):
        connection.sendall(bytes(TRIAL_BYTES))
        if len(connection.makefile("rb").read(TRIAL_BYTES)) == TRIAL_BYTES:
            return None
    return "carry"


def _interfaces() -> dict[str, str]:
    """By IPv4 address. A bare host may have no `ip`."""
    entries = array.array("B", bytes(4096 * _ENTRY.size))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        request = struct.pack("iP", len(entries), entries.buffer_info()[0])
        size, _ = struct.unpack("iP", fcntl.ioctl(probe, _SIOCGIFCONF, request))
    return {
        socket.inet_ntoa(address): label.rstrip(b"\0").decode().partition(":")[0]
        for label, address in _ENTRY.iter_unpack(entries.tobytes()[:size])
    }


def _source_toward(peer: str) -> str:
    # Connecting a datagram socket sends nothing.
    with suppress(OSError, UnicodeError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return str(probe.getsockname()[0])
    return "127.0.0.1"


def _named_address() -> str:
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(socket.gethostname())
    return "no address"
