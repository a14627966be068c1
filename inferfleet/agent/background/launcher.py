"""Starts detached jobs by forking a process that has the probe imported already.

A new Python for each job would cost a proof more than its requests do. The launcher is a fork of
the agent, with none of its threads or open files. It ends with the agent, and its jobs go on.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from inferfleet.agent.rpc import code
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout

_MAX_MESSAGE = 1 << 16


def expect_jobs(layout: Layout) -> None:
    """Have the launcher get ready now, and not while a service is down."""
    _launcher(layout)


def launch(layout: Layout, name: str, log: Path) -> int:
    """Start the job of the service `name`, and return its pid."""
    # A user's `killall python3` may have ended the first.
    for _ in range(2):
        with suppress(OSError, ValueError):
            _launcher(layout).send(json.dumps([name, str(log)]).encode())
            return int(_launcher(layout).recv(_MAX_MESSAGE))
        _launcher.cache_clear()
    raise Failure("the probe does not start. Is the host short of memory, or of room on its disk?")


@cache
def _launcher(layout: Layout) -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        _fork(lambda: _launch_jobs(layout, theirs))
    return ours


def _fork(work: Callable[[], None]) -> None:
    if os.fork():
        return
    try:
        os.setsid()
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _launch_jobs(layout: Layout, agent: socket.socket) -> None:
    # The lock and the connection must end with the agent. They are covered, not closed, as the
    # objects that hold them could otherwise close some later file of the same number.
    nothing = os.open(os.devnull, os.O_RDWR)
    kept = {nothing, agent.fileno(), *code.descriptors}
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - kept:
        os.dup2(nothing, descriptor, inheritable=descriptor <= 2)
    # Imported here so that only the launcher pays for asyncio and the load client.
    from inferfleet.agent.background.worker import work

    gc.freeze()
    # So that the kernel reaps the jobs.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while request := agent.recv(_MAX_MESSAGE):
        _fork(lambda: _work(partial(work, layout), agent, *json.loads(request)))


def _work(work: Callable[[str], None], agent: socket.socket, name: str, log: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = b"none"
    try:
        with open(log, "w") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
        # Only now, as a job is known by the log that it writes to.
        pid = b"%d" % os.getpid()
    finally:
        with agent, suppress(OSError):
            agent.send(pid)
    work(name)
