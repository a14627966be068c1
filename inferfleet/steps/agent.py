"""Starts the agent on a host with one command, and calls it for the rest of the run."""

import getpass
import io
import marshal
import shlex
import socket
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import gevent
from gevent.lock import RLock
from pyinfra import logger
from pyinfra.api import Host

from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.resources import PACKAGE
from inferfleet.steps.console import Report
from inferfleet.steps.link import Link, LinkLost, Payload
from inferfleet.steps.ssh import reconnect, transport_of

T = TypeVar("T")

RECONNECT_PAUSES = (0, 2, 5)
# In a rollout, where giving up on a host would undo the whole fleet's work.
PATIENT_PAUSES = (0, 1, 2, 2, 5, 5, 5, 10, 10, 20, 30, 30)
# Well within the lock's lease.
PING_SECONDS = 2

# Reads the zipapp from standard input into a file with no name, so that it leaves nothing behind.
_BOOTSTRAP = "; ".join(
    [
        "import os, runpy, sys, tempfile",
        "sys.version_info >= (3, 9) or sys.exit('inferfleet needs Python 3.9 or newer on a host.')",
        "sys.platform == 'linux' or sys.exit('inferfleet serves on Linux hosts only.')",
        "app = tempfile.TemporaryFile(dir='/dev/shm' if os.access('/dev/shm', os.W_OK) else None)",
        "app.write(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))",
        "app.flush()",
        "runpy.run_path('/proc/self/fd/%d' % app.fileno(), run_name='__main__')",
    ]
)
_PYTHON_OPTIONS = ["-I", "-S", "-c", _BOOTSTRAP]
# The head of a .pyc that is not held against its source. See PEP 552.
_UNCHECKED_BYTECODE = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
# Root is of use only with systemd; without either, the service lives in the user's own folder.
_START = (
    "command -v python3 >/dev/null || { echo 'Install python3, 3.9 or newer, on it.'; exit 1; }; "
    'if [ "$(id -u)" -ne 0 ] && [ -d /run/systemd/system ] && sudo -n true 2>/dev/null; '
    'then exec sudo -n python3 "$@"; else exec python3 "$@"; fi'
)


@cache
def zipapp() -> bytes:
    """The probe and the agent, as one file that Python can run.

    A host with this Python's version takes the bytecode, and any other compiles the source.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", "from inferfleet.agent.main import main\nmain()\n")
        archive.writestr("inferfleet/__init__.py", "")
        for path in sorted([*PACKAGE.glob("agent/*.py"), *PACKAGE.glob("probe/*.py")]):
            name = f"inferfleet/{path.parent.name}/{path.name}"
            archive.writestr(name, path.read_bytes())
            archive.writestr(f"{name}c", _UNCHECKED_BYTECODE + marshal.dumps(_code_of(path)))
    return buffer.getvalue()


def _code_of(path: Path) -> CodeType | None:
    return SourceFileLoader(path.stem, str(path)).get_code(path.stem)


class Agent:
    def __init__(self, host: Host, run: str) -> None:
        self.host = host
        self.run = run
        self._link: Link | None = None
        self._wants_lock = False
        self._was_lost = False
        self._pauses: tuple[int, ...] = RECONNECT_PAUSES
        # Another host's greenlet may call, to ask for files.
        self._turn = RLock()

    def call(
        self,
        verb: str,
        payload: Payload | None = None,
        report: Report | None = None,
        **arguments: Any,
    ) -> Any:
        """Every verb is safe to repeat, so a lost link is made again and the call sent anew."""
        if self.host.state.print_input:
            # Never the arguments, which may hold secrets.
            logger.info(f"{self.host.print_prefix}>>> inferfleet agent: {verb}")
        return self.converse(lambda link: link.call(verb, arguments, payload, report))

    def converse(self, talk: Callable[[Link], T]) -> T:
        """Have the link to oneself. If it is lost, `talk` starts again on a new one."""
        with self._turn:
            return self._converse(talk)

    def _converse(self, talk: Callable[[Link], T]) -> T:
        # A host that was given up on gets one more try with each call.
        pauses = iter(self._pauses if self._link else [0] * self._was_lost)
        while True:
            try:
                self._link = self._link or self._start()
                return talk(self._link)
            except LinkLost:
                self.close()
                if (pause := next(pauses, None)) is None:
                    self._was_lost = self._wants_lock
                    raise
            gevent.sleep(pause)
            if self.host.name != LOCAL:
                reconnect(self.host)

    def lock(self) -> None:
        """Keep other deploys off the host until this run ends."""
        if not self._wants_lock:
            self.call("lock", **self._claim())
            self._wants_lock = True
            gevent.spawn(self._keep_pinging)

    def persevere(self) -> None:
        self._pauses = PATIENT_PAUSES

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _keep_pinging(self) -> None:
        while True:
            gevent.sleep(PING_SECONDS)
            if self._link:
                self._link.ping()

    def _claim(self) -> dict[str, Any]:
        return {"run": self.run, "operator": operator()}

    def _start(self) -> Link:
        if self.host.name == LOCAL:
            link = Link.to_process([sys.executable, *_PYTHON_OPTIONS])
        else:
            command = shlex.join(["sh", "-c", _START, "inferfleet", *_PYTHON_OPTIONS])
            link = Link.over_ssh(transport_of(self.host), command)
        try:
            link.send(b"%d\n%s" % (len(zipapp()), zipapp()))
            if self._wants_lock:
                link.call("lock", {**self._claim(), "resumes": True})
        except Failure:
            link.close()
            raise
        return link


def operator() -> str:
    user = "someone"
    with suppress(KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}"
