"""An HTTP/1.1 client on bare sockets, which notes when each piece of a body arrives."""

from __future__ import annotations

import asyncio
import errno
import json
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import perf_counter
from typing import Any

from inferfleet.probe.host.traffic import OUR_SEGMENT_SIZE
from inferfleet.probe.llm.deadlines import within
from inferfleet.probe.llm.responses import HttpError, ResponseParser
from inferfleet.probe.service.endpoint import Endpoint

__all__ = ["HttpError", "ResponseParser", "TlsError", "get", "request"]

MAX_BODY = 256 * 1024 * 1024

# Takes a piece of the body and the moment at which it arrived. Returns whether that was only a
# keep-alive, which a server that hangs may go on sending.
BodyReader = Callable[[bytes, float], Any]

_READ_SIZE = 64 * 1024
# Pieces are timed as they come, and read so many at once, while the code is in the CPU's cache.
_BACKLOG = 32
_EMPTY_LINE = b"\r\n\r\n"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TlsError(HttpError):
    """The server is there, and no handshake with it succeeds."""


class _Exchange(asyncio.Protocol):
    def __init__(self, on_body: BodyReader, is_eager: bool = False) -> None:
        self.parser = ResponseParser()
        self.batch = 1 if is_eager else _BACKLOG
        self.on_body = on_body
        self.heard = perf_counter()
        self.received = 0
        self.backlog: list[tuple[bytes, float]] = []
        self.done: asyncio.Future[HttpError | None] = asyncio.get_running_loop().create_future()

    def read_from(self, connection: socket.socket) -> None:
        try:
            piece = connection.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        if piece:
            self.data_received(piece)
        else:
            self.connection_lost(None)

    def data_received(self, data: bytes) -> None:
        self.backlog.append((data, perf_counter()))
        # Whatever ends a chunked reply ends in an empty line, or is a part of one.
        may_end = data[-4:] in _EMPTY_LINE or not self.parser.is_chunked
        if may_end or len(self.backlog) == self.batch:
            self.catch_up()

    def catch_up(self) -> None:
        pieces, self.backlog = self.backlog, []
        if self.done.done():
            return
        try:
            for piece, moment in pieces:
                self.received += len(piece)
                body = self.parser.feed(piece)
                if not (body and self.on_body(body, moment)):
                    self.heard = moment
            if self.received > MAX_BODY:
                raise HttpError("the reply does not end")
        except HttpError as error:
            self._finish(error)
        if self.parser.finished:
            self._finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.catch_up()
        try:
            self.parser.close()
        except HttpError as error:
            self._finish(error)
        self._finish(None)

    def _finish(self, error: HttpError | None) -> None:
        if not self.done.done():
            self.done.set_result(error)


async def request(
    endpoint: Endpoint,
    route: str,
    body: Any,
    on_body: BodyReader,
    patience: float,
    is_eager: bool = False,
) -> int:
    """POST `body`, or GET when it is None, and return the status.

    Gives up after `patience` seconds of silence. Every request has a connection of its own, so
    none waits unseen for a pool or meets a connection that the server has closed. `on_body` gets
    each piece as it arrives only if the request `is_eager`.
    """
    exchange, payload = _Exchange(on_body, is_eager), _encode(endpoint, route, body)
    with ExitStack() as held:
        try:
            await within(patience, _send(endpoint, payload, exchange, held))
        except (OSError, asyncio.TimeoutError) as failure:
            kind = TlsError if getattr(failure, "library", None) == "SSL" else HttpError
            raise kind(f"no connection to {endpoint.authority}{_reason(failure)}") from None
        while not exchange.done.done():
            left = exchange.heard + patience - perf_counter()
            if left <= 0:
                raise HttpError(f"nothing arrived for {patience:g} s")
            await asyncio.wait([exchange.done], timeout=left)
            exchange.catch_up()
    if error := exchange.done.result():
        raise error
    return exchange.parser.status


async def get(endpoint: Endpoint, route: str, patience: float) -> tuple[int, bytes]:
    pieces: list[bytes] = []
    status = await request(endpoint, route, None, lambda body, _: pieces.append(body), patience)
    return status, b"".join(pieces)


async def _send(endpoint: Endpoint, payload: bytes, exchange: _Exchange, held: ExitStack) -> None:
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET
    connection = held.enter_context(socket.socket(family, socket.SOCK_STREAM))
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A closed connection would hold its port for a minute, and a fast run would use them up.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    # Only where the server is a replica of this host, which host/traffic.py watches.
    if not endpoint.name:
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, OUR_SEGMENT_SIZE)
    await loop.sock_connect(connection, (endpoint.address, endpoint.port))
    if endpoint.tls:
        transport, _ = await loop.create_connection(
            lambda: exchange, sock=connection, ssl=endpoint.tls, server_hostname=endpoint.name or ""
        )
        held.callback(transport.abort)
        transport.write(payload)
        return
    # Setting a transport up would count in the time to the first token.
    loop.add_reader(connection.fileno(), exchange.read_from, connection)
    held.callback(loop.remove_reader, connection.fileno())
    # A server may refuse a request without taking all of it.
    with suppress(ConnectionError):
        await loop.sock_sendall(connection, payload)


def _reason(failure: Exception) -> str:
    """Empty if the server is simply not there."""
    if certificate := getattr(failure, "verify_message", None):
        return f": {certificate}"
    if getattr(failure, "library", None) == "SSL":
        return ": it does not speak TLS"
    is_ours = getattr(failure, "errno", None) in (errno.EMFILE, errno.EADDRNOTAVAIL)
    return ": the client has run out of sockets" if is_ours else ""


def _encode(endpoint: Endpoint, route: str, body: Any) -> bytes:
    payload = b"" if body is None else json.dumps(body).encode()
    headers = {"Host": endpoint.authority, "Connection": "close", **endpoint.headers}
    if payload:
        headers.update({"Content-Type": "application/json", "Content-Length": str(len(payload))})
    lines = [f"{'POST' if payload else 'GET'} {endpoint.prefix}{route} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + payload
