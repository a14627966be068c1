"""Sees other people's requests to a replica, from the kernel's own account of each connection.

That works for any engine, and tells a request under way from a connection that is only kept open.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

# Our own connections ask for this odd segment size, which the server's end of each then shows,
# less the room for options. So they are known whichever process has made them.
OUR_SEGMENT_SIZE = 16_001
_MAX_OPTIONS = 40

# A dump of the established TCP sockets, each with its tcp_info. See sock_diag(7).
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _WITH_INFO, _ESTABLISHED = 4, 20, 0x301, 2, 1 << 1
_ERROR, _DONE, _INFO = 2, 3, 2
# The groups that hear of each TCP socket's end, for IPv4 and IPv6. They need no root.
_TCP_CLOSURES = 0b101
_HEADER = struct.Struct("=IHHII")
_SOCKET = struct.Struct("!4xHH16s16s32x")
_FIGURES = struct.Struct("=16xI24xI4xI64xQQ")


@dataclass(frozen=True)
class Connection:
    port: int
    peer_port: int
    is_within_host: bool
    segment_size: int
    ms_since_sent: int
    ms_since_received: int
    bytes_sent: int
    bytes_received: int

    @property
    def is_ours(self) -> bool:
        return self.is_within_host and 0 <= OUR_SEGMENT_SIZE - self.segment_size <= _MAX_OPTIONS

    @property
    def waits(self) -> bool:
        return not self.bytes_sent or self.ms_since_received < self.ms_since_sent

    def is_busy(self, quiet_ms: int) -> bool:
        """A request waits for its reply, or a part of the reply has gone out within `quiet_ms`."""
        return self.bytes_received > 0 and (self.waits or self.ms_since_sent < quiet_ms)


def requests_of_others(ports: Collection[int], quiet_ms: int) -> set[tuple[int, int, int]] | None:
    """Names each request under way that is not the probe's. None if the kernel will not say."""
    try:
        everything = open_connections()
    except (OSError, struct.error):
        return None
    return {
        (one.port, one.peer_port, one.bytes_received)
        for one in everything
        if one.port in ports and one.is_busy(quiet_ms) and not one.is_ours
    }


def open_connections() -> list[Connection]:
    bodies = (body for family in (socket.AF_INET, socket.AF_INET6) for body in _dump(family))
    return [one for body in bodies for one in _connection(body)]


@contextmanager
def hearing_closures() -> Iterator[Callable[[], Iterator[Connection]]]:
    """Gives a function that lists the connections which have ended since it was last called."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.setblocking(False)
        kernel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
        kernel.bind((0, _TCP_CLOSURES))

        def closed() -> Iterator[Connection]:
            # Until there is no more, or the kernel says that it has dropped some.
            with suppress(OSError):
                while True:
                    yield from _connection(kernel.recv(1 << 16)[_HEADER.size :])

        yield closed


def _connection(body: bytes) -> Iterator[Connection]:
    """None for a message that has no tcp_info."""
    port, peer_port, address, peer = _SOCKET.unpack_from(body)
    # A connection to any of 127.0.0.0/8 comes from 127.0.0.1.
    is_within = address == peer or (body[0] == socket.AF_INET and peer[0] == 127)
    offset = _SOCKET.size
    while offset < len(body):
        size, kind = struct.unpack_from("=HH", body, offset)
        if kind == _INFO:
            yield Connection(port, peer_port, is_within, *_FIGURES.unpack_from(body, offset + 4))
        offset += (size + 3) & ~3


def _dump(family: int) -> Iterator[bytes]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, _WITH_INFO, _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP, 1, 0) + request)
        while True:
            messages, offset = kernel.recv(1 << 16), 0
            while offset < len(messages):
                size, kind, *_ = _HEADER.unpack_from(messages, offset)
                body = messages[offset + _HEADER.size : offset + size]
                # A kernel without tcp_diag puts its error in the closing message.
                if kind == _ERROR or (kind == _DONE and any(body[:4])):
                    raise OSError("the kernel lists no sockets")
                if kind == _DONE:
                    return
                yield body
                offset += (size + 3) & ~3
