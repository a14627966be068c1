"""The requests that shared gateways have logged, by team and model."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from inferfleet.results.terminal.table import new_table, plain

USAGE_FORMAT = 1
_COUNTS = ("requests", "errors", "limited")


@dataclass
class Usage:
    since: datetime
    # By gateway, team and model.
    sums: dict[tuple[str, str | None, str | None], Counter[str]] = field(default_factory=dict)
    # The first request that each host's log has had since then.
    first: dict[str, datetime] = field(default_factory=dict)

    def add(
        self, gateway: str, host: str, first: int | None, rows: Iterable[Mapping[str, Any]]
    ) -> None:
        if first:
            seen = datetime.fromtimestamp(first, UTC)
            self.first[host] = min(seen, self.first.get(host, seen))
        for row in rows:
            own = self.sums.setdefault((gateway, row["team"], row["model"]), Counter())
            own.update({key: row[key] for key in (*_COUNTS, "milliseconds")})

    @property
    def rows(self) -> list[dict[str, Any]]:
        places = sorted(self.sums, key=lambda place: [(not one, one or "") for one in place])
        return [
            dict(zip(("gateway", "team", "model"), place, strict=True))
            | {key: self.sums[place][key] for key in _COUNTS}
            | {"seconds": self.sums[place]["milliseconds"] / 1000}
            for place in places
        ]

    def as_json(self) -> str:
        first = {host: time.isoformat() for host, time in self.first.items()}
        about = {"format": USAGE_FORMAT, "since": self.since.isoformat(), "first_requests": first}
        return json.dumps({**about, "usage": self.rows}, indent=2)


def print_usage(console: Console, usage: Usage) -> None:
    names = ("gateway", "team", "model")
    numbers = (Column(name, justify="right") for name in (*_COUNTS, "seconds"))
    table = new_table(*(Column(name, overflow="fold") for name in names), *numbers)
    for row in usage.rows:
        texts = (Text(plain(row[name] or "-")) for name in names)
        table.add_row(*texts, *(f"{row[key]:,}" for key in _COUNTS), f"{row['seconds']:,.1f}")
    if not usage.first:
        console.print(f"The gateways have logged no request since {usage.since:%Y-%m-%d %H:%M %Z}.")
        return
    console.print(table)
    for host, time in usage.first.items():
        console.print(f"The first of these requests on {host} was at {time:%Y-%m-%d %H:%M %Z}.")
