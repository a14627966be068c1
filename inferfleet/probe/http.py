"""An HTTP/1.1 client on a bare asyncio protocol, which notes when each piece of a body arrives."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

from inferfleet.probe.endpoint import Endpoint, authority

MAX_HEAD = 64 * 1024
MAX_BODY = 256 * 1024 * 1024


class HttpError(Exception):
    """No whole reply arrived."""


class ResponseParser:
    """Takes a response in pieces cut anywhere, and returns the body without its framing."""

    def __init__(self) -> None:
        self.status = 0
        self.finished = False
        self._buffer = b""
        self._chunked = False
        # What is left of the body or of this chunk; None when the body ends with the connection.
        self._remaining: int | None = None

    def feed(self, data: bytes) -> bytes:
        self._buffer += data
        try:
            if not self.status and not self._read_head():
                return b""
            return self._read_chunks() if self._chunked else self._take()
        except (ValueError, IndexError):
            raise HttpError("the reply is not valid HTTP") from None

    def close(self) -> None:
        if not self.finished and (not self.status or self._remaining is not None):
            raise HttpError("the connection closed before the reply was complete")

    def _read_head(self) -> bool:
        head = self._read_until(b"\r\n\r\n")
        if head is None:
            return False
        first, *lines = head.decode("latin-1").lower().split("\r\n")
        if not first.startswith("http/"):
            raise ValueError(first)
        self.status = int(first.split()[1])
        headers = {name: value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self._chunked = "chunked" in headers.get("transfer-encoding", "")
        if self._chunked or self.status in (204, 304):
            self._remaining = 0
        elif "content-length" in headers:
            self._remaining = _length(headers["content-length"], 10)
        return True

    def _read_until(self, mark: bytes) -> bytes | None:
        text, found, rest = self._buffer.partition(mark)
        if len(text) > MAX_HEAD:
            raise ValueError("endless line")
        if found:
            self._buffer = rest
        return text if found else None

    def _take(self) -> bytes:
        body = self._buffer[: self._remaining]
        self._buffer = self._buffer[len(body) :]
        if self._remaining is not None:
            self._remaining -= len(body)
            self.finished = not self._remaining and not self._chunked
        return body

    def _read_chunks(self) -> bytes:
        pieces = []
        while self._buffer and not self.finished:
            if self._remaining:
                pieces.append(self._take())
            elif (line := self._read_until(b"\r\n")) is None:
                break
            elif line:
                self._remaining = _length(line.partition(b";")[0], 16)
                self.finished = not self._remaining
        return b"".join(pieces)


def _length(text: str | bytes, base: int) -> int:
    length = int(text, base)
    if length < 0:
        raise ValueError(text)
    return length


# Takes a piece of the body and the moment at which it arrived.
BodyReader = Callable[[bytes, float], None]


class _Exchange(asyncio.Protocol):
    def __init__(self, on_body: BodyReader) -> None:
        self.parser = ResponseParser()
        self.on_body = on_body
        self.heard = time.perf_counter()
        self.received = 0
        self.done: asyncio.Future[HttpError | None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.heard = time.perf_counter()
        self.received += len(data)
        try:
            if self.received > MAX_BODY:
                raise HttpError("the reply does not end")
            if body := self.parser.feed(data):
                self.on_body(body, self.heard)
        except HttpError as error:
            self._finish(error)
        if self.parser.finished:
            self._finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        try:
            self.parser.close()
        except HttpError as error:
            self._finish(error)
        self._finish(None)

    def _finish(self, error: HttpError | None) -> None:
        if not self.done.done():
            self.done.set_result(error)


async def request(
    endpoint: Endpoint, route: str, body: Any, on_body: BodyReader, patience: float
) -> int:
    """POST `body`, or GET when it is None, and return the status.

    Gives up after `patience` seconds of silence. Every request has a connection of its own, so
    none waits unseen for a pool or meets a connection that the server has closed.
    """
    exchange = _Exchange(on_body)
    loop = asyncio.get_running_loop()
    try:
        connecting = loop.create_connection(lambda: exchange, endpoint.address, endpoint.port)
        transport, _ = await asyncio.wait_for(connecting, patience)
    except (OSError, asyncio.TimeoutError):
        raise HttpError(f"no connection to {authority(endpoint.address, endpoint.port)}") from None
    try:
        transport.write(_encode(endpoint, route, body))
        while not exchange.done.done():
            left = exchange.heard + patience - time.perf_counter()
            if left <= 0:
                raise HttpError(f"nothing arrived for {patience:g} s")
            await asyncio.wait([exchange.done], timeout=left)
    finally:
        transport.abort()
    if error := exchange.done.result():
        raise error
    return exchange.parser.status


async def get(endpoint: Endpoint, route: str, patience: float) -> tuple[int, bytes]:
    pieces: list[bytes] = []
    status = await request(endpoint, route, None, lambda body, _: pieces.append(body), patience)
    return status, b"".join(pieces)


def _encode(endpoint: Endpoint, route: str, body: Any) -> bytes:
    payload = b"" if body is None else json.dumps(body).encode()
    headers = {"Host": authority(endpoint.address, endpoint.port), "Connection": "close"}
    headers.update(endpoint.headers)
    if payload:
        headers.update({"Content-Type": "application/json", "Content-Length": str(len(payload))})
    lines = [f"{'POST' if payload else 'GET'} {route} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + payload
