"""The serving end of a link: requests on standard input, replies on standard output.

A request is a line of JSON, {"verb", "arguments", "size"}, and then `size` raw bytes. Each reply
is a line of JSON after MARK, which sets it apart from whatever a login script or a library prints.
It holds `progress`, `result` or `error`, or nothing at all as a sign of life.
"""

from __future__ import annotations

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from inferfleet.probe.errors import Failure

MARK = b"\x1e"
HEARTBEAT_SECONDS = 1
REPORT_SECONDS = 0.25
BLOCK = 1 << 20

_writing = threading.Lock()
hung_up = threading.Event()


class Payload:
    """The bytes that follow a request."""

    def __init__(self, size: int) -> None:
        self.remaining = size

    def blocks(self, size: int) -> Iterator[bytes]:
        while size:
            block = sys.stdin.buffer.read(min(size, BLOCK))
            if not block:
                raise EOFError
            size -= len(block)
            self.remaining -= len(block)
            yield block


def report(text: str, done: int | None = None, total: int | None = None) -> None:
    _send({"progress": [text, done, total]})


class Meter:
    """Reports the progress of a transfer, and ends one that nobody waits for any more."""

    def __init__(self, text: str, total: int) -> None:
        self.text, self.total = text, total
        self.done, self._reported = 0, 0.0

    def count(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            if hung_up.is_set():
                raise EOFError
            self.done += len(block)
            if time.monotonic() - self._reported > REPORT_SECONDS:
                report(f"{self.text} (MB)", self.done // 10**6, self.total // 10**6)
                self._reported = time.monotonic()
            yield block


def outcome_of(work: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": work()}
    except (Failure, OSError) as error:
        return {"error": str(error)}
    except EOFError:
        return {"error": "the transfer was cut off"}
    except Exception:
        return {"error": f"inferfleet has a bug here. Please report:\n{traceback.format_exc()}"}


def serve(verbs: Mapping[str, Callable[..., Any]]) -> None:
    """Answer requests until the other end hangs up. A verb that has begun runs to its end."""
    for line in sys.stdin.buffer:
        request = json.loads(line)
        arguments, payload = request["arguments"], Payload(request["size"] or 0)
        if request["size"] is not None:
            arguments["payload"] = payload
        finished = threading.Event()
        threading.Thread(target=_beat, args=(finished,), daemon=True).start()
        outcome = outcome_of(lambda: verbs[request["verb"]](**arguments))  # noqa: B023
        with suppress(EOFError):
            for _ in payload.blocks(payload.remaining):
                pass
        finished.set()
        _send(outcome)


def _beat(finished: threading.Event) -> None:
    while not finished.wait(HEARTBEAT_SECONDS):
        _send({})


def _send(message: dict[str, Any]) -> None:
    with _writing:
        try:
            sys.stdout.buffer.write(MARK + json.dumps(message).encode() + b"\n")
            sys.stdout.buffer.flush()
        except OSError:
            hung_up.set()
