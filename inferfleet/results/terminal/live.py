"""The table of `status --watch`."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.table import Column, Table
from rich.text import Text

from inferfleet.results.terminal.status import time_span
from inferfleet.results.terminal.table import new_table, plain, state_cell


@dataclass(frozen=True)
class LiveRow:
    host: str
    service: str
    state: str
    # For a gateway, its replicas that are up, of all.
    replica: str = "-"
    release: str | None = None
    uptime: float | None = None
    restarts: int | None = None
    hangs: int | None = None
    running: float | None = None
    waiting: float | None = None
    tokens_per_second: float | None = None


def live_table(rows: Iterable[LiveRow], caption: str) -> Table:
    names = (Column(name, overflow="fold") for name in ("host", "service", "release", "state"))
    numbers = ("replica", "up", "restarts", "hangs", "running", "waiting", "tokens/s")
    table = new_table(*names, *(Column(name, justify="right") for name in numbers))
    table.caption, table.caption_justify = caption, "left"
    for row in rows:
        counts = (row.restarts, row.hangs, row.running, row.waiting, row.tokens_per_second)
        table.add_row(
            *(Text(plain(text or "-")) for text in (row.host, row.service, row.release)),
            *(state_cell(row.state), row.replica),
            "-" if row.uptime is None else time_span(row.uptime),
            *("-" if count is None else f"{count:,.0f}" for count in counts),
        )
    return table
