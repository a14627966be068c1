"""Starts detached jobs by forking a process that has the probe imported already.

A new Python for each job would cost a proof more than its requests do. The agent cannot fork them
itself, as it has threads and holds the lock. The launcher ends with the agent, and its jobs go on.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from inferfleet.agent import code
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout


def start_agent(arguments: list[str], **streams: Any) -> subprocess.Popen[bytes]:
    """Start the agent again, in a session of its own."""
    argv = [sys.executable, "-I", "-S", code.location, *arguments]
    inherited = [int(Path(code.location).name)]
    return subprocess.Popen(argv, pass_fds=inherited, start_new_session=True, **streams)


def expect_jobs(layout: Layout) -> None:
    """Have the launcher get ready now, and not while a service is down."""
    _launcher()


def launch(name: str, log: Path) -> int:
    """Start the job of the service `name`, and return its pid."""
    said = b""
    # A user's `killall python3` may have ended the first.
    for _ in range(2):
        launcher = _launcher()
        assert launcher.stdin
        assert launcher.stdout
        with suppress(BrokenPipeError):
            launcher.stdin.write(json.dumps([name, str(log)]).encode() + b"\n")
        if (said := launcher.stdout.readline()).strip().isdigit():
            return int(said)
        said += launcher.communicate()[0]
        _launcher.cache_clear()
    raise Failure(f"the probe does not start. {said.decode(errors='replace')}".strip())


@cache
def _launcher() -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return start_agent(["launch"], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, bufsize=0)


def launch_jobs(layout: Layout) -> None:
    """The launcher's process."""
    gc.disable()
    for module in ("agent.jobs", "probe.tasks"):
        import_module(f"inferfleet.{module}")
    gc.freeze()
    gc.enable()
    # So that the kernel reaps the jobs.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not os.fork():
            _become_job(layout, *json.loads(line))


def _become_job(layout: Layout, name: str, log: str) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        with open(log, "w") as output, open(os.devnull) as nothing, open(os.dup(1), "w") as agent:
            for file, descriptor in ((nothing, 0), (output, 1), (output, 2)):
                os.dup2(file.fileno(), descriptor)
            # Only now, as a job is known by the log that it writes to.
            print(os.getpid(), file=agent)
        import_module("inferfleet.agent.jobs").work(layout, name)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
