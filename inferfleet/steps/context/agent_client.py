"""Starts the agent on a host with one command, and calls it for the rest of the run."""

import getpass
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import gevent
from gevent.lock import RLock
from pyinfra import logger
from pyinfra.api import Host

from inferfleet.agent.host.lock import lock
from inferfleet.agent.host.proxy import use_proxy
from inferfleet.agent.rpc.code import put_code
from inferfleet.agent.rpc.registry import FIRST_MODULES, MODULES
from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.fleet.access import Access
from inferfleet.steps.console import Report
from inferfleet.steps.deadline import SURVEYING, deadline
from inferfleet.steps.rpc.connection import Connection, ConnectionLost, Payload, sending, time_limit
from inferfleet.steps.rpc.typed import Handler, P, R, stub
from inferfleet.steps.rpc.zipapp import PYTHON_OPTIONS, first_zipapp, zipapp
from inferfleet.steps.ssh import reconnect, transport_of
from inferfleet.steps.ssh.sudo import as_root, opening

T = TypeVar("T")

RECONNECT_PAUSES = (0, 2, 5)
# In a rollout, where giving up on a host would undo the whole fleet's work.
PATIENT_PAUSES = (0, 1, 2, 2, 5, 5, 5, 10, 10, 20, 30, 30)
# The tries end this long after a host was last heard, as each may take its time to fail.
GIVE_UP_SECONDS = 120
LAST_TRY_SECONDS = 10
# After that it is left alone for so long, or every step that follows would wait for it in turn.
REST_SECONDS = 30
# Well within the lock's lease.
PING_SECONDS = 2

_START = (
    "command -v python3 >/dev/null || { echo 'Install python3, 3.9 or newer, on it.'; exit 1; }; "
    'exec python3 "$@"'
)


class Agent:
    def __init__(self, host: Host, run: str, access: Access | None = None) -> None:
        self.host = host
        self.run = run
        self.access = access or Access()
        # Runs once the lock is taken. If it fails, so does each call of `lock`.
        self.on_lock: Callable[[], None] | None = None
        self._connection: Connection | None = None
        self._wants_lock = False
        self._was_lost = False
        # When the host was last known to be there, and until when it is left alone.
        self._heard = self._rests_until = 0.0
        self._pauses: tuple[int, ...] = RECONNECT_PAUSES
        self._has_all_code = False
        # Several greenlets may call at once, and one of them connects or takes the lock.
        self._connecting, self._locking = RLock(), RLock()

    def remote(self, handler: Handler[P, R], report: Report | None = None) -> Callable[P, R]:
        """The host's `handler`, to be called with its own arguments. `report` gets its progress."""
        return stub(handler, partial(self.call, report=report))

    def call(
        self,
        request: str,
        payload: Payload | None = None,
        report: Report | None = None,
        **arguments: Any,
    ) -> Any:
        """Every request is safe to repeat, so it is sent again after a lost connection."""
        if self.host.state.print_input:
            # Never the arguments, which may hold secrets.
            logger.info(f"{self.host.print_prefix}>>> inferfleet agent: {request}")
        talk = partial(
            Connection.call, request=request, arguments=arguments, payload=payload, report=report
        )
        with deadline.limit(SURVEYING if request == "survey" else 1):
            return self.converse(talk, needs_all_code=MODULES[request] not in FIRST_MODULES)

    def converse(self, talk: Callable[[Connection], T], needs_all_code: bool = True) -> T:
        """If the connection is lost, `talk` starts again on a new one."""
        with self._connecting:
            self._heard = time.monotonic()
            pauses = self._patience()
            connection = self._connected(pauses, needs_all_code)
        while True:
            try:
                return talk(connection)
            except ConnectionLost as lost:
                with self._connecting:
                    if self._connection is not connection:
                        # Another call has noticed first, and has made a new one or given up.
                        pauses = self._patience()
                    if self._connection in (connection, None):
                        self._recover(lost, pauses)
                    connection = self._connected(pauses, needs_all_code)

    def lock(self) -> None:
        """Keep other deploys off the host until this run ends."""
        with self._locking:
            if not self._wants_lock:
                self.remote(lock)(self.run, operator())
                self._wants_lock = True
                gevent.spawn(self._keep_pinging)
            if self.on_lock:
                self.on_lock()
                self.on_lock = None

    def persevere(self) -> None:
        self._pauses = PATIENT_PAUSES

    def close(self) -> None:
        if self._connection:
            self._heard = max(self._heard, self._connection.heard)
            self._connection.close()
        self._connection, self._rests_until = None, 0

    def _keep_pinging(self) -> None:
        while True:
            gevent.sleep(PING_SECONDS)
            if self._connection:
                self._connection.ping()

    def _patience(self) -> Iterator[int]:
        """A host that was given up on gets one more try with each call, after its rest."""
        if time.monotonic() < self._rests_until:
            raise ConnectionLost("the connection was lost, and the host does not let us in again.")
        if self._connection:
            return iter(self._pauses)
        return iter([0] if self._was_lost else [])

    def _connected(self, pauses: Iterator[int], needs_all_code: bool) -> Connection:
        while True:
            try:
                self._connection = self._connection or self._start()
                if needs_all_code and not self._has_all_code:
                    self._connection.remote(put_code)(sending(Payload(len(zipapp()), [zipapp()])))
                    self._has_all_code = True
                return self._connection
            except ConnectionLost as lost:
                self._recover(lost, pauses)

    def _recover(self, lost: ConnectionLost, pauses: Iterator[int]) -> None:
        was_connected = bool(self._connection)
        self.close()
        away = time.monotonic() - self._heard
        pause, left = next(pauses, None), GIVE_UP_SECONDS - away
        if pause is None or left <= 0:
            self._was_lost = self._wants_lock
            self._rests_until = time.monotonic() + REST_SECONDS if away > LAST_TRY_SECONDS else 0
            raise lost
        if was_connected:
            logger.warning(f"{self.host.print_prefix}{lost} Connecting again.")
        gevent.sleep(min(pause, left))
        if self.host.name != LOCAL:
            with suppress(TimeoutError), time_limit(max(left - pause, LAST_TRY_SECONDS)):
                reconnect(self.host)

    def _start(self) -> Connection:
        if self.host.name == LOCAL:
            connection, first = Connection.to_process([sys.executable, *PYTHON_OPTIONS]), ""
        else:
            command = as_root(["sh", "-c", _START, "inferfleet", *PYTHON_OPTIONS])
            connection = Connection.over_ssh(transport_of(self.host), command)
            first = opening(self.host, self.access)
        code = zipapp() if self._has_all_code else first_zipapp()
        try:
            connection.send(b"%s%d\n%s" % (first.encode(), len(code), code))
            if self.access.proxy:
                connection.remote(use_proxy)(self.access.proxy)
            if self._wants_lock:
                connection.remote(lock)(self.run, operator(), resumes=True)
        except Failure:
            connection.close()
            raise
        return connection


def operator() -> str:
    user = "someone"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"
