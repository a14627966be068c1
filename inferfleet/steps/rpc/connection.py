"""The calling end of a connection to an agent or a worker. agent/rpc/wire.py has the format."""

import json
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

import gevent
import paramiko
from gevent.lock import Semaphore
from gevent.queue import Queue

from inferfleet.agent.rpc import wire
from inferfleet.agent.rpc.registry import CONCURRENT
from inferfleet.errors import Failure
from inferfleet.probe.errors import failure_of
from inferfleet.steps.console import Report
from inferfleet.steps.rpc.typed import Handler, P, R, stub

# The other end gives a sign of life every second, so this much silence is a dead connection.
SILENCE_SECONDS = 60
MAX_MESSAGE = 256 << 20
# Each piece of a long request must go out within SILENCE_SECONDS.
PIECE = 1 << 17

_CONNECTION_ERRORS = (OSError, EOFError, paramiko.SSHException)


class ConnectionLost(Failure):
    pass


@dataclass(frozen=True)
class Payload:
    """Bytes that follow a request. Iterating again starts from the beginning."""

    size: int
    blocks: Iterable[bytes]


def sending(payload: Payload) -> wire.Payload:
    """As a handler's argument. It travels after the request, and arrives as this type."""
    return cast(wire.Payload, payload)


def tune_transport(transport: paramiko.Transport) -> None:
    # Saves a delayed acknowledgement per request. Behind a bastion there is no socket.
    if isinstance(transport.sock, socket.socket):
        transport.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport.set_keepalive(15)


class Connection:
    def __init__(
        self, stream: socket.socket | paramiko.Channel, process: "subprocess.Popen[bytes] | None"
    ) -> None:
        self.stream = stream
        self.process = process
        self._buffer = bytearray()
        self._sending, self._in_order = Semaphore(), Semaphore()
        # The replies to each request that has no outcome yet. They are read while there is one.
        self._inboxes: dict[int, Queue[dict[str, Any] | ConnectionLost]] = {}
        self._reader: gevent.Greenlet[..., None] | None = None
        self._ids = count()
        self._stray_output: deque[str] = deque(maxlen=10)
        # When the other end last spoke.
        self.heard = 0.0
        stream.settimeout(SILENCE_SECONDS)

    @classmethod
    def to_process(cls, argv: list[str]) -> "Connection":
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            end = theirs.fileno()
            # In its own session, so that Ctrl-C does not cut it off in the middle of a change.
            process = subprocess.Popen(
                argv, stdin=end, stdout=end, stderr=end, start_new_session=True
            )
        return cls(ours, process)

    @classmethod
    def over_ssh(cls, transport: paramiko.Transport, command: str) -> "Connection":
        try:
            with time_limit(SILENCE_SECONDS):
                tune_transport(transport)
                channel = transport.open_session()
                channel.set_combine_stderr(True)
                channel.exec_command(command)
        except _CONNECTION_ERRORS as error:
            raise ConnectionLost(f"the connection was lost ({error}).") from None
        return cls(channel, None)

    def remote(
        self, handler: Handler[P, R], take_piece: Callable[[Any], None] | None = None
    ) -> Callable[P, R]:
        def send(request: str, payload: Payload | None = None, **arguments: Any) -> Any:
            return self.call(request, arguments, payload, take_piece=take_piece)

        return stub(handler, send)

    def call(
        self,
        request: str,
        arguments: dict[str, Any],
        payload: Payload | None = None,
        report: Report | None = None,
        take_piece: Callable[[Any], None] | None = None,
    ) -> Any:
        """Calls are made one at a time, but for those in CONCURRENT."""
        number, inbox = next(self._ids), Queue[dict[str, Any] | ConnectionLost]()
        size = payload and payload.size
        message = {"id": number, "request": request, "arguments": arguments, "size": size}
        with nullcontext() if request in CONCURRENT else self._in_order:
            try:
                with self._sending:
                    self._inboxes[number] = inbox
                    self._reader = self._reader or gevent.spawn(self._sort_replies)
                    self._send_request(message, payload)
                return _outcome(inbox, report, take_piece)
            finally:
                self._inboxes.pop(number, None)

    def send(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), PIECE):
                with time_limit(SILENCE_SECONDS):
                    self.stream.sendall(data[start : start + PIECE])
        except TimeoutError:
            raise _silent() from None
        except _CONNECTION_ERRORS:
            # Whatever the other end said before it went explains more than a broken pipe does.
            if self._reader:
                self._reader.join()
            while True:
                self._reply()

    def ping(self) -> None:
        """A sign of life, unless a request is going out, which is one. A call will find a fault."""
        if not self._sending.locked():
            with self._sending, suppress(*_CONNECTION_ERRORS), time_limit(SILENCE_SECONDS):
                self.stream.sendall(b"\n")

    def close(self) -> None:
        """Hang up. The other end finishes what it is doing, which is not waited for long."""
        with suppress(*_CONNECTION_ERRORS), time_limit(2):
            self.stream.close()
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=1)

    def _send_request(self, request: dict[str, Any], payload: Payload | None) -> None:
        try:
            self.send(json.dumps(request).encode() + b"\n")
            if payload:
                for block in payload.blocks:
                    self.send(block)
        except BaseException:
            # The other end would take the next request for the rest of this one.
            self.close()
            raise

    def _sort_replies(self) -> None:
        try:
            while self._inboxes:
                reply = self._reply()
                if (inbox := self._inboxes.get(reply["id"])) is None:
                    continue
                inbox.put(reply)
                if "result" in reply or "error" in reply:
                    del self._inboxes[reply["id"]]
                # Or the pieces of a long answer would pile up.
                gevent.sleep(0)
        except ConnectionLost as lost:
            for inbox in self._inboxes.values():
                inbox.put(lost)

    def _reply(self) -> dict[str, Any]:
        while True:
            stray, mark, message = self._line().partition(wire.MARK)
            if stray.strip():
                self._stray_output.append(stray.decode(errors="replace").strip())
            if mark:
                return dict(json.loads(message))

    def _line(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            try:
                received = self.stream.recv(1 << 16)
            except TimeoutError:
                raise _silent() from None
            except _CONNECTION_ERRORS:
                received = b""
            if not received or searched > MAX_MESSAGE:
                raise self._lost()
            self._buffer += received
            self.heard = time.monotonic()
        line = bytes(self._buffer[:end])
        del self._buffer[: end + 1]
        return line

    def _lost(self) -> ConnectionLost:
        if self._stray_output:
            return ConnectionLost("the connection ended with: " + "\n".join(self._stray_output))
        return ConnectionLost("the connection was lost.")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """paramiko waits for ever for room in a full socket, and for the reply to some requests."""
    # It would catch a TimeoutError, and try again.
    with gevent.Timeout(seconds) as timer:
        try:
            yield
        except gevent.Timeout as expired:
            raise TimeoutError("timed out") if expired is timer else expired from None


def _silent() -> ConnectionLost:
    return ConnectionLost(f"the connection was lost: nothing came for {SILENCE_SECONDS:g} s.")


def _outcome(
    inbox: "Queue[dict[str, Any] | ConnectionLost]",
    report: Report | None,
    take_piece: Callable[[Any], None] | None,
) -> Any:
    while not isinstance(reply := inbox.get(), ConnectionLost):
        if "result" in reply:
            return reply["result"]
        if "error" in reply:
            raise failure_of(reply)
        if report and "progress" in reply:
            report(*reply["progress"])
        if take_piece and "piece" in reply:
            take_piece(reply["piece"])
    raise reply
