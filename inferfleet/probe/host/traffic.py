"""Sees other people's requests to a replica, from the kernel's own account of each connection.

That works for any engine, and tells a request under way from a connection that is only kept open.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass

# Our own connections ask for this odd segment size, which the server's end of each then shows,
# less the room for options. So they are known whichever process has made them.
OUR_SEGMENT_SIZE = 16_001
_MAX_OPTIONS = 40

# A dump of the established TCP sockets, each with its tcp_info. See sock_diag(7).
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP, _WITH_INFO, _ESTABLISHED = 4, 20, 0x301, 2, 1 << 1
_ERROR, _DONE, _INFO = 2, 3, 2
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

    def is_busy(self, quiet_ms: int) -> bool:
        """A request waits for its reply, or a part of the reply has gone out within `quiet_ms`."""
        waits = not self.bytes_sent or self.ms_since_received < self.ms_since_sent
        return self.bytes_received > 0 and (waits or self.ms_since_sent < quiet_ms)


def requests_of_others(ports: Collection[int], quiet_ms: int) -> set[tuple[int, int, int]] | None:
    """Names each request under way that is not the probe's. None if the kernel will not say."""
    try:
        everything = [*_connections(socket.AF_INET), *_connections(socket.AF_INET6)]
    except (OSError, struct.error):
        return None
    return {
        (one.port, one.peer_port, one.bytes_received)
        for one in everything
        if one.port in ports and one.is_busy(quiet_ms) and not one.is_ours
    }


def _connections(family: int) -> Iterator[Connection]:
    for body in _dump(family):
        port, peer_port, address, peer = _SOCKET.unpack_from(body)
        # A connection to any of 127.0.0.0/8 comes from 127.0.0.1.
        is_within = address == peer or (family == socket.AF_INET and peer[0] == 127)
        offset = _SOCKET.size
        while offset < len(body):
            size, kind = struct.unpack_from("=HH", body, offset)
            if kind == _INFO:
                figures = _FIGURES.unpack_from(body, offset + 4)
                yield Connection(port, peer_port, is_within, *figures)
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
