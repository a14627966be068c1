"""Runs `inferfleet` commands for the acceptance run, and keeps what they print."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from inferfleet.cli.options import handling_signals
from inferfleet.errors import Failure

# That of this very environment, which need not be on the path.
_INFERFLEET = [sys.executable, "-P", "-c", "from inferfleet.cli import main; main()"]


class Interrupted(Exception):
    pass


@dataclass
class Step:
    name: str
    outcome: str = "not run"
    reason: str = ""
    seconds: float | None = None
    output: bytes = b""

    @property
    def has_passed(self) -> bool:
        return self.outcome == "passed"


class Commands:
    def __init__(self, fleet: Path) -> None:
        self.fleet = fleet
        # The last signal that asked for an end.
        self.signal: int | None = None
        self._step = Step("")
        self._must_end = False
        self._process: subprocess.Popen[bytes] | None = None

    def passing_signals_on(self) -> AbstractContextManager[None]:
        """A signal ends the command under way in good order, and leaves us to write the file."""

        def pass_on(number: int, _: object) -> None:
            self.signal, self._must_end = number, True
            if self._process:
                self._process.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

        return handling_signals(pass_on)

    def begin(self, step: Step) -> None:
        """What is printed from now on belongs to it."""
        self._step = step
        _show(f"\n=== {step.name}\n".encode())

    def run(self, command: str, *options: str, fleet: Path | None = None) -> bytes:
        """Return its standard output. Raise Failure unless it exits with 0."""
        self._heed_signal()
        words = [command, str(fleet or self.fleet), *options]
        # The hosts are to know a copy of the fleet file as the file itself.
        env = os.environ | {"NO_COLOR": "1", "INFERFLEET_ORIGIN": str(self.fleet.resolve())}
        env.pop("FORCE_COLOR", None)
        self._keep(os.fsencode(f"$ inferfleet {shlex.join(words)}\n"))
        with tempfile.TemporaryFile() as stdout:
            with subprocess.Popen(
                [*_INFERFLEET, *words], env=env, stdout=stdout, stderr=subprocess.PIPE
            ) as self._process:
                assert self._process.stderr
                for block in iter(partial(os.read, self._process.stderr.fileno(), 1 << 16), b""):
                    self._keep(block)
            stdout.seek(0)
            printed, status = stdout.read(), self._process.returncode
        self._keep(printed, is_shown=bool(status) or "--json" not in options)
        self._heed_signal()
        if status:
            raise Failure(f"inferfleet {command} exited with {status}.")
        return printed

    def _keep(self, output: bytes, is_shown: bool = True) -> None:
        self._step.output += output
        if is_shown:
            _show(output)

    def _heed_signal(self) -> None:
        """Once for each, so that the logs can still be collected."""
        if self._must_end:
            self._must_end = False
            raise Interrupted


def _show(output: bytes) -> None:
    # The terminal may have gone, in a run of hours.
    with suppress(OSError):
        click.echo(output, nl=False, err=True)
