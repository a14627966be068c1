"""The reports of `status` and `history`, as tables or as JSON."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from inferfleet.errors import counted
from inferfleet.plan.host.ownership import describe, marked
from inferfleet.plan.release.drift import Drift
from inferfleet.results.terminal.grouping import alike, name_hosts, spread
from inferfleet.results.terminal.table import failure_lines, new_table, one_line, plain, state_cell

STATUS_FORMAT = 1
WELL, UNWELL, DRIFTED = 0, 1, 3
SHOWN_ANSWER = 30


@dataclass(frozen=True)
class WatchdogStatus:
    verdict: str
    detail: str | None
    # Since the replica was last deployed.
    hangs: int
    restarts: int

    def __str__(self) -> str:
        """Empty when there is nothing to tell."""
        said = {
            "hung": "has found it hung, and will restart it",
            "verifying": "checks and warms it before it gets requests",
            "failing": "has found it failing, and will restart it",
            "given up": "has stopped it",
        }
        parts = [f"has restarted it {counted(self.restarts, 'time')}"] if self.restarts else []
        parts += filter(None, [said.get(self.verdict)])
        why = f": {one_line(self.detail)}" if self.detail and self.verdict != "verifying" else ""
        return f"the watchdog {', and '.join(parts)}{why}" if parts else ""


@dataclass(frozen=True)
class ReplicaStatus:
    host: str
    service: str
    # None for a service that has no replica on the host.
    replica: int | None
    state: str
    # False for a batch, and for a service that the fleet file does not have on this host.
    is_wanted: bool = True
    release: str | None = None
    previous: str | None = None
    uptime_seconds: float | None = None
    restarts: int | None = None
    answer: str | None = None
    error: str | None = None
    # From the stored proof, and of all the host's replicas together.
    host_throughput: float | None = None
    drift: list[Drift] = field(default_factory=list)
    last_event: Mapping[str, Any] | None = None
    deploying: str | None = None
    # The owner, where that is not this fleet: its name, or the path of a file without one.
    other_fleet: str | None = None
    # Why the host is drained or out. It is then not expected to serve.
    out: str | None = None
    # The engine with its version, and the releases that `rollback --to` can name here.
    engine: str | None = None
    kept: list[str] = field(default_factory=list)
    # None where it is turned off, and while a deploy has yet to verify the replica.
    watchdog: WatchdogStatus | None = None
    # In a replica that spans hosts: its rank, and the host that takes the requests.
    rank: int | None = None
    head: str | None = None


@dataclass(frozen=True)
class CardStatus:
    host: str
    # None for a fault that names no card by its number.
    card: str | None
    # "healthy", "warning", "failed" or "skipped".
    state: str
    services: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GatewayStatus:
    host: str
    service: str
    is_wanted: bool = True
    state: str = "unreachable"
    replicas_up: int = 0
    replicas: int = 0
    drift: list[Drift] = field(default_factory=list)
    other_fleet: str | None = None


@dataclass(frozen=True)
class Status:
    replicas: list[ReplicaStatus] = field(default_factory=list)
    gateways: list[GatewayStatus] = field(default_factory=list)
    cards: list[CardStatus] = field(default_factory=list)

    @property
    def rows(self) -> list[ReplicaStatus | GatewayStatus]:
        return [*self.replicas, *self.gateways]

    @property
    def faults(self) -> dict[str, str]:
        """What is not serving, by host."""
        texts: dict[str, dict[str, None]] = {}
        for row in self.rows:
            is_out = isinstance(row, ReplicaStatus) and row.out
            if row.is_wanted and not is_out and (row.other_fleet or row.state != "serving"):
                owner = row.other_fleet
                fault = f"belongs to {describe(owner)}" if owner else f"is {row.state}"
                fault = fault.replace("is no replicas", "has no replicas")
                texts.setdefault(row.host, {})[f"{_described(row)} {fault}"] = None
        for card in (card for card in self.cards if card.state == "failed"):
            for service in card.services:
                texts.setdefault(card.host, {})[f"{service} is on failed card {card.card}"] = None
        return {host: ", ".join(some) + "." for host, some in texts.items()}

    @property
    def exit_status(self) -> int:
        if self.faults:
            return UNWELL
        return DRIFTED if any(row.drift for row in self.rows) else WELL

    def as_json(self) -> str:
        return json.dumps({"format": STATUS_FORMAT, **asdict(self)}, indent=2)


def print_status(console: Console, status: Status, grouped: bool = False) -> None:
    def look(row: ReplicaStatus) -> Hashable:
        same = (_name(row), row.replica, row.release, row.state, row.restarts, row.answer, row.rank)
        return same if grouped else id(row)

    names = (Column(name, overflow="fold") for name in ("host", "service", "release", "state"))
    numbers = (Column(name, justify="right") for name in ("replica", "up", "restarts", "tokens/s"))
    table = new_table(*names, *numbers, Column("answer", overflow="fold"))
    for group in alike(status.replicas, look):
        row, hosts = group[0], name_hosts([one.host for one in group], crowded=True)
        uptimes = [one.uptime_seconds for one in group if one.uptime_seconds is not None]
        rates = [one.host_throughput for one in group if one.host_throughput and not one.replica]
        table.add_row(
            *(Text(hosts), Text(_name(row)), Text(row.release or "-"), state_cell(row.state)),
            "-" if row.replica is None else str(row.replica),
            spread(uptimes, time_span),
            "-" if row.restarts is None else str(row.restarts),
            spread(rates, "{:,.1f}".format),
            Text(f"(rank {row.rank})" if row.rank else one_line(row.answer or "-", SHOWN_ANSWER)),
        )
    for gateway in status.gateways:
        place = (Text(gateway.host), Text(_name(gateway)), "gateway", state_cell(gateway.state))
        table.add_row(*place, f"{gateway.replicas_up}/{gateway.replicas}")
    console.print(table)
    for line in (*_card_lines(status.cards), *_remarks(status)):
        console.print(line, soft_wrap=True)


def _name(row: ReplicaStatus | GatewayStatus) -> str:
    return plain(marked(row.service, row.other_fleet))


def _described(row: ReplicaStatus | GatewayStatus) -> str:
    return row.service if isinstance(row, ReplicaStatus) else f"the gateway of {row.service}"


def _card_lines(cards: Sequence[CardStatus]) -> Iterator[str]:
    """For each host: how many cards are in each state, and what is wrong with any."""
    by_host: dict[str, list[CardStatus]] = {}
    for card in cards:
        by_host.setdefault(card.host, []).append(card)

    def account(own: Sequence[CardStatus]) -> str:
        counts = Counter(card.state for card in own if card.card)
        states = (
            f"{count} {state}".replace("warning", "with a warning")
            for state, count in counts.items()
        )
        problems = dict.fromkeys(plain(text) for card in own for text in card.problems)
        return "\n".join([f"cards: {', '.join(states) or 'none listed'}", *problems])

    yield from failure_lines({host: account(own) for host, own in by_host.items()})


def _remarks(status: Status) -> Iterator[str]:
    """Each once, with the hosts that share it."""
    hosts: dict[str, dict[str, str]] = {}
    for row in status.rows:
        who = _described(row)
        texts = [f"drift in {who}: {drift.text}" for drift in row.drift]
        if isinstance(row, ReplicaStatus) and row.error:
            texts.append(f"{who}, replica {row.replica}: {row.error}")
        if isinstance(row, ReplicaStatus) and (deed := str(row.watchdog or "")):
            texts.append(f"{who}, replica {row.replica}: {deed}")
        if isinstance(row, ReplicaStatus) and row.deploying:
            texts.append(f"{row.deploying} is deploying now")
        if isinstance(row, ReplicaStatus) and row.out:
            texts.append(f"{who} is out of service: {plain(row.out)}")
        for text in texts:
            hosts.setdefault(text, {})[row.host] = text
    for sharing in hosts.values():
        yield from failure_lines(sharing)
    if any(row.drift for row in status.rows):
        yield "serve puts drift right, and serve --dry shows how."


def print_history(console: Console, entries: Sequence[Mapping[str, Any]]) -> None:
    keys = ["time", "host", "service", "release", "event", "operator", "run", "detail"]
    keys += [key for key in ("engine", "commit", "message") if any(e.get(key) for e in entries)]
    table = new_table(*(Column(key, overflow="fold") for key in keys))
    for entry in entries:
        table.add_row(*(Text(plain(str(entry.get(key) or "-"))) for key in keys))
    console.print(table if entries else "These hosts have recorded nothing yet.")


def time_span(seconds: float) -> str:
    units = (("d", 86_400), ("h", 3600), ("m", 60))
    whole = (f"{seconds // size:.0f}{unit}" for unit, size in units if seconds >= 2 * size)
    return next(whole, f"{seconds:.0f}s")
