"""Runs pyinfra's command in this process, and leaves the process as it was."""

import asyncio
import gc
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from importlib import import_module
from unittest.mock import patch

import click
import gevent
import pyinfra
from pyinfra import context
from pyinfra.api import arguments, connectors, output
from pyinfra.connectors.ssh import SSHConnector

from inferfleet.steps.context.run import Run
from inferfleet.steps.deadline import deadline
from tests.support.controller import Outcome

# Importing it would patch threads and sockets for every other test.
with patch("gevent.monkey.patch_all"):
    from pyinfra_cli import util
    from pyinfra_cli.main import main

_OUT_OF_BOUNDS = [
    (subprocess.Popen, "__init__"),
    (socket.socket, "__init__"),
    (threading.Thread, "start"),
    (os, "fork"),
    (os, "kill"),
]
# pyinfra reads every installed package's, twice in each run.
_entry_points = cache(connectors.entry_points)


class Process:
    """One run of the controller, in `folder`."""

    def __init__(self, folder):
        self.folder, self.is_killed = folder, False
        self._handlers, self._last_words = {}, None

    def run(self, argv, env, stdin, clock, stand_ins):
        with _replaced(stand_ins), self._on_its_own(argv, env, stdin), clock.driving_gevent():
            try:
                main()
            except SystemExit as ending:
                status = ending.code or 0
            if isinstance(status, str):
                print(status, file=sys.stderr)
                status = 1
            printed = self._printed()
        if self.is_killed:
            return Outcome(-signal.SIGKILL, *self._last_words)
        return Outcome(status, *printed)

    def interrupt(self):
        self._handlers[signal.SIGINT](signal.SIGINT, None)

    def kill(self):
        """It has to unwind, but what it says and writes from now on goes nowhere."""
        self.is_killed, self._last_words = True, self._printed()
        (nowhere := self.folder / "after the kill").mkdir(exist_ok=True)
        os.chdir(nowhere)
        self.interrupt()

    def _printed(self):
        sys.stdout.flush()
        return [click.unstyle((self.folder / name).read_text()) for name in ("stdout", "stderr")]

    @contextmanager
    def _on_its_own(self, argv, env, stdin):
        with (
            chdir(self.folder),
            open(os.devnull) as nothing,
            open("stdout", "w") as stdout,
            open("stderr", "w") as stderr,
            ExitStack() as stack,
        ):
            enter = stack.enter_context
            enter(patch.dict(os.environ, env, clear=True))
            enter(warnings.catch_warnings())
            enter(patch.dict(util.PYTHON_CODES))
            enter(patch.dict(vars(deadline)))
            for manager in (context.ctx_state, context.ctx_config, context.ctx_inventory):
                stack.callback(manager.reset)
            stack.callback(pyinfra.logger.setLevel, pyinfra.logger.level)
            # Looking through all of pytest's objects would be a twentieth of a run.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            own = {
                (sys, "argv"): ["pyinfra", *map(str, argv)],
                (sys, "path"): list(sys.path),
                (sys, "stdin"): stdin or nothing,
                (sys, "stdout"): stdout,
                (sys, "stderr"): stderr,
                (pyinfra.logger, "handlers"): [],
                (signal, "signal"): self._handlers.__setitem__,
                (signal, "getsignal"): self._handlers.get,
                (gevent, "signal_handler"): lambda *_: None,
                (gc, "freeze"): lambda: None,
                (ThreadPoolExecutor, "map"): lambda pool, work, items: map(work, items),
                (connectors, "entry_points"): _entry_points,
                **dict.fromkeys(_OUT_OF_BOUNDS, _refuse),
            }
            # The run sets these for good.
            changed = [
                *((sys, "dont_write_bytecode"), (pyinfra, "is_cli"), (pyinfra.logger, "propagate")),
                *((output, "_echo"), (output, "_format_text"), (SSHConnector, "connect")),
                *((arguments, "all_global_arguments"), (Run, "current")),
                (sys.modules["pyinfra.api.operation"], "get_operation_order_from_stack"),
            ]
            for place, value in ({place: getattr(*place) for place in changed} | own).items():
                enter(patch.object(*place, value))
            yield


def _refuse(*arguments, **_):
    raise NotImplementedError(f"a fleet in memory has no process, thread or socket: {arguments}")


@contextmanager
def _replaced(stand_ins):
    """Each object, under every name that it has been imported by."""
    places = [(*place, real) for real in stand_ins for place in _names()[id(real)]]
    for module, name, real in places:
        setattr(module, name, stand_ins[real])
    try:
        yield
    finally:
        for module, name, real in places:
            setattr(module, name, real)


@cache
def _names():
    """By each object's id. All is imported first, or a late import would keep a stand-in."""
    for package in ("agent", "plan", "probe", "results", "steps"):
        root = import_module(f"inferfleet.{package}")
        for found in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            import_module(found.name)
    ours = {module for name, module in sys.modules.items() if name.startswith("inferfleet.")}
    names = {}
    for module in (*ours, asyncio, os, subprocess, time):
        for name, value in vars(module).items():
            names.setdefault(id(value), []).append((module, name))
    return names
