"""The serving end of a connection: requests on standard input, replies on standard output.

A request is a line of JSON, {"id", "request", "arguments", "size"}, and then `size` raw bytes. Each
reply is a line of JSON after MARK, which sets it apart from whatever a login script or a library
prints. Beside its request's `id` it holds `progress`, a `piece` of a long answer, `result` or
`error`, or nothing at all as a sign of life. The caller's sign of life is an empty line.
"""

from __future__ import annotations

import errno
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from inferfleet.probe.errors import DiskFull, Failure, outcome_from

MARK = b"\x1e"
HEARTBEAT_SECONDS = 1
REPORT_SECONDS = 0.25
BLOCK = 1 << 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

# Held to write a reply and to import a handler. A fork during either would hang at the next.
no_fork = threading.Lock()
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
# The request that each thread is answering. Those that a handler starts speak for the main thread.
_requests: dict[int | None, int | None] = {}
hung_up = threading.Event()
last_heard = time.time()


class Payload:
    """The bytes that follow a request."""

    def __init__(self, size: int) -> None:
        self.remaining = size
        # Until then, standard input is the handler's to read.
        self.taken = threading.Event()

    def blocks(self, size: int) -> Iterator[bytes]:
        while size:
            block = sys.stdin.buffer.read(min(size, BLOCK))
            if not block:
                raise EOFError
            size -= len(block)
            self.remaining -= len(block)
            hear()
            if not self.remaining:
                self.taken.set()
            yield block


def report(text: str, done: int | None = None, total: int | None = None) -> None:
    _send({"progress": [text, done, total]})


def send_piece(**piece: Any) -> None:
    _send({"piece": piece})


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
    except Failure as error:
        return outcome_from(error)
    except OSError as error:
        return outcome_from(_explain(error))
    except EOFError:
        return {"error": "the transfer was cut off"}
    except Exception:
        import traceback

        return {"error": f"inferfleet has a bug here. Please report:\n{traceback.format_exc()}"}


def _explain(error: OSError) -> Failure:
    if error.errno not in NO_ROOM:
        return Failure(str(error))
    path = error.filename2 or error.filename or "a file"
    full = "the disk is full" if error.errno == errno.ENOSPC else "the disk quota is used up"
    return DiskFull(f"{full}, so {path} cannot be written. Make room there, and run again.")


def serve(handlers: Mapping[str, Callable[..., Any]], concurrent: Collection[str] = ()) -> None:
    """Answer requests until the other end hangs up. A request that has begun runs to its end.

    They are taken in order, except that each that is `concurrent` gets a thread.
    """
    in_order: queue.SimpleQueue[tuple[dict[str, Any], Payload] | None] = queue.SimpleQueue()
    threads: list[threading.Thread] = []

    def hand_over(item: tuple[dict[str, Any], Payload] | None) -> None:
        if item and item[0]["request"] in concurrent:
            threads.append(threading.Thread(target=_answer, args=(handlers, *item)))
            threads[-1].start()
        else:
            in_order.put(item)

    threading.Thread(target=_listen, args=(hand_over,), daemon=True).start()
    for item in iter(in_order.get, None):
        _answer(handlers, *item)
    for thread in threads:
        thread.join()


def _answer(
    handlers: Mapping[str, Callable[..., Any]], request: dict[str, Any], payload: Payload
) -> None:
    _requests[threading.get_ident()] = request.get("id")
    arguments = request["arguments"]
    if request["size"] is not None:
        arguments["payload"] = payload
    finished = threading.Event()
    threading.Thread(target=_beat, args=(finished,), daemon=True).start()
    outcome = outcome_of(lambda: handlers[request["request"]](**arguments))
    with suppress(EOFError):
        for _ in payload.blocks(payload.remaining):
            pass
    payload.taken.set()
    finished.set()
    _send(outcome)
    del _requests[threading.get_ident()]


def _listen(hand_over: Callable[[Any], None]) -> None:
    """Also while a handler works, so that the caller is heard, and missed as soon as it goes."""
    with suppress(OSError, ValueError):
        for line in sys.stdin.buffer:
            hear()
            if line.strip():
                request = json.loads(line)
                payload = Payload(request["size"] or 0)
                hand_over((request, payload))
                if request["size"]:
                    payload.taken.wait()
    hung_up.set()
    hand_over(None)


def hear() -> None:
    global last_heard
    last_heard = time.time()


def _beat(finished: threading.Event) -> None:
    while not finished.wait(HEARTBEAT_SECONDS):
        _send({})


def _send(message: dict[str, Any]) -> None:
    of_main = _requests.get(threading.main_thread().ident)
    message["id"] = _requests.get(threading.get_ident(), of_main)
    with no_fork:
        try:
            sys.stdout.buffer.write(MARK + json.dumps(message).encode() + b"\n")
            sys.stdout.buffer.flush()
        except OSError:
            hung_up.set()
