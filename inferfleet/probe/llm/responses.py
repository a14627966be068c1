"""Reads an HTTP/1.1 response that arrives in pieces."""

from __future__ import annotations

import re
from itertools import repeat

MAX_HEAD = 64 * 1024

# A shorter piece has too few chunks to gain by _plain_chunks.
_HURRY_BYTES = 1024
_HEAD_END = re.compile(rb"\r?\n\r?\n")


class HttpError(Exception):
    """No whole reply arrived."""


class ResponseParser:
    """Takes a response in pieces cut anywhere, and returns the body without its framing."""

    __slots__ = ("_buffer", "_remaining", "finished", "is_chunked", "status")

    def __init__(self) -> None:
        self.status = 0
        self.finished = False
        self._buffer = b""
        self.is_chunked = False
        # What is left of the body or of this chunk; None when the body ends with the connection.
        self._remaining: int | None = None

    def feed(self, data: bytes) -> bytes:
        if self._buffer:
            data, self._buffer = self._buffer + data, b""
        try:
            if not self.status:
                data = self._read_head(data)
            return self._read_chunks(data) if self.is_chunked else self._take(data)
        except (ValueError, IndexError):
            raise HttpError("the reply is not valid HTTP") from None

    def close(self) -> None:
        if not self.finished and (not self.status or self._remaining is not None):
            raise HttpError("the connection closed before the reply was complete")

    def _read_head(self, data: bytes) -> bytes:
        """Return what follows it. Interim replies, such as 100 Continue, are passed over."""
        status = 100
        while 100 <= status < 200:
            if not b"HTTP/".startswith(data[:5].upper()):
                raise ValueError("another protocol")
            if not (end := _HEAD_END.search(data)):
                self._keep(data)
                return b""
            first, *lines = data[: end.start()].decode("latin-1").lower().split("\n")
            status, data = int(first.split()[1]), data[end.end() :]
        if not 200 <= status < 1000:
            raise ValueError(status)
        self.status = status
        headers = {name: value.strip() for name, _, value in (x.partition(":") for x in lines)}
        self.is_chunked = "chunked" in headers.get("transfer-encoding", "")
        if self.is_chunked or status in (204, 304):
            self._remaining = 0
        elif "content-length" in headers:
            self._remaining = int(headers["content-length"])
            if self._remaining < 0:
                raise ValueError(self._remaining)
        return data

    def _keep(self, unfinished: bytes) -> None:
        if len(unfinished) > MAX_HEAD:
            raise ValueError("endless line")
        self._buffer = unfinished

    def _take(self, data: bytes) -> bytes:
        body = data[: self._remaining]
        if self._remaining is not None:
            self._remaining -= len(body)
            self.finished = not self._remaining
        return body

    def _read_chunks(self, data: bytes) -> bytes:
        """Runs for every token, so it moves an offset and does not cut the data down."""
        start, size, length, pieces = 0, self._remaining or 0, len(data), []
        may_hurry = length > _HURRY_BYTES
        while start < length and not self.finished:
            if size:
                pieces.append(data[start : start + size])
                start += size
                size = max(0, start - length)
            elif (end := data.find(b"\r\n", start)) < 0:
                self._keep(data[start:])
                break
            elif end == start:
                start += 2
            elif may_hurry:
                bodies, taken = _plain_chunks(data[start:])
                pieces += bodies
                start, may_hurry = start + taken, False
            else:
                size, start = int(data[start:end].partition(b";")[0], 16), end + 2
                if size < 0:
                    raise ValueError(size)
                self.finished = not size
        self._remaining = size
        return b"".join(pieces)


def _plain_chunks(data: bytes) -> tuple[list[bytes], int]:
    """The whole chunks that it begins with, and the bytes they take, with no loop in Python.

    None of them, if any has an extension or a line end of HTTP's in it.
    """
    parts = data.removesuffix(b"0\r\n\r\n").split(b"\r\n")
    del parts[(len(parts) - 1) // 2 * 2 :]
    bodies = parts[1::2]
    try:
        is_plain = [*map(int, parts[::2], repeat(16))] == [*map(len, bodies)] and all(bodies)
    except ValueError:
        is_plain = False
    return (bodies, sum(map(len, parts)) + 2 * len(parts)) if is_plain else ([], 0)
