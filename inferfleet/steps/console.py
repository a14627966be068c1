"""Progress bars that share the terminal with pyinfra's log."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import gevent
import pyinfra
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from inferfleet.results.control_codes import printable
from inferfleet.results.terminal.grouping import FEW_HOSTS, HeldLines

HOLD_SECONDS = 3
# Without a terminal, a long step says how it is doing this often.
QUIET_SECONDS = 10
# Bold and the plain colours, which are all that pyinfra puts in a line.
_STYLE = re.compile(r"(\x1b\[(?:[012]|22|3[0-7])m)")
_NO_COMMANDS = re.compile(f"Error: {_STYLE.pattern}*executed 0 commands")

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


class _Bars(Progress):
    def get_renderables(self) -> Iterable[RenderableType]:
        """Those that have been at it longest."""
        yield self.make_tasks_table(self.tasks[:FEW_HOSTS])
        if len(self.tasks) > FEW_HOSTS:
            yield f"  and {len(self.tasks) - FEW_HOSTS} more"


_bars = _Bars(
    SpinnerColumn(),
    TimeElapsedColumn(),
    BarColumn(bar_width=12),
    # The only column that may wrap, and so the one that gives way on a narrow terminal.
    TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
    console=console,
    transient=True,
)

# Takes a text and, where the work can be counted, how much is done and how much there is.
Report = Callable[..., None]


class Log(logging.Handler):
    """Prints above the bars, and keeps errors, which pyinfra reports nowhere else.

    What the hosts of `crowd` say alike within a moment becomes one line.
    """

    def __init__(self, crowd: Sequence[str] = ()) -> None:
        super().__init__()
        self.errors: list[str] = []
        self._held = HeldLines(crowd)
        self._timer: gevent.Greenlet[..., None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self.errors.append(Text.from_ansi(record.getMessage()).plain)
        if "-->" in record.getMessage():
            # pyinfra prints the blank line above a heading as it formats that.
            self.flush()
        # pyinfra counts a step as one command, and so says that a failed one has done nothing.
        line = _NO_COMMANDS.sub("Failed", self.format(record))
        if self._held.hold(line):
            self._timer = self._timer or gevent.spawn_later(HOLD_SECONDS, self.flush, True)
        else:
            self.flush()
            _print(line)

    def flush(self, goes_on: bool = False) -> None:
        for line in self._held.release(goes_on):
            _print(line)


def _print(line: str) -> None:
    """A line may quote an engine."""
    parts = (part if _STYLE.fullmatch(part) else printable(part) for part in _STYLE.split(line))
    console.print(Text.from_ansi("".join(parts)), soft_wrap=True)


def take_over_log(crowd: Sequence[str] = ()) -> Log:
    # pyinfra's spinner would erase the bars, and they its log lines.
    os.environ["PYINFRA_PROGRESS"] = "off"
    log = Log(crowd)
    log.setFormatter(pyinfra.logger.handlers[0].formatter)
    pyinfra.logger.handlers = [log]
    # With no handler, its thread prints a traceback for each try at a host that is booting.
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    return log


def clear_bars() -> None:
    if _bars.live.is_started:
        _bars.stop()


@contextmanager
def progress(title: str) -> Iterator[Report]:
    showing = _bar if console.is_terminal and sys.stderr.isatty() else _lines
    with showing(title) as show:

        def report(text: str, done: int | None = None, total: int | None = None) -> None:
            count = f" {done:,}/{total:,}" if total else ""
            show(printable(f"{title}: {text}{count}"), done, total)
            # Work that never waits would otherwise keep the bars, and other hosts, from moving.
            gevent.sleep(0)

        yield report


@contextmanager
def _bar(title: str) -> Iterator[Report]:
    task = _bars.add_task(title, total=None)

    def show(text: str, done: int | None, total: int | None) -> None:
        # Short of the total, because a full bar stops the clock and there may be more to come.
        _bars.update(task, description=text, completed=done, total=total and total + 0.01)

    try:
        _bars.start()
        yield show
    finally:
        _bars.remove_task(task)
        if not _bars.tasks:
            clear_bars()


@contextmanager
def _lines(title: str) -> Iterator[Report]:
    latest, began = title, time.monotonic()

    def show(text: str, done: int | None, total: int | None) -> None:
        nonlocal latest
        latest = text

    def tick() -> None:
        while True:
            gevent.sleep(QUIET_SECONDS)
            pyinfra.logger.info(f"{latest} ({time.monotonic() - began:.0f} s)")

    ticker = gevent.spawn(tick)
    try:
        yield show
    finally:
        ticker.kill(block=False)
