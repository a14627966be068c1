"""How many hosts a rate of requests needs, from what a run has measured."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Column

from inferfleet.errors import Failure, suggest
from inferfleet.fleet import Rollout
from inferfleet.plan.rollout.waves import sizes
from inferfleet.probe.stats.summary import USUAL_LIMITS, holds
from inferfleet.results.analysis.cost import cost_per_hour
from inferfleet.results.analysis.verdicts import LIMITED, amount, counted
from inferfleet.results.storage.reader import Measured, RunResults
from inferfleet.results.terminal.table import new_table, one_line

_PLANS = {
    "traffic": "for the traffic alone",
    "spare": "with a spare",
    "wave": "with a wave out",
    "spare_and_wave": "with a spare and a wave out",
}
_SEARCH = "Measure with scenario server, which finds the highest rate"


@dataclass(frozen=True)
class Need:
    hosts: int
    cost_per_hour: float | None


@dataclass(frozen=True)
class Sizing:
    service: str
    rate: float
    # The requests a second that a host held within `limits`, or the hosts of one replica together.
    capacity: float
    hosts_per_replica: int
    limits: dict[str, float]
    rollout: dict[str, str]
    # By the keys of _PLANS. None where a wave takes every host.
    needs: dict[str, Need | None]
    warnings: list[str]


def size(
    results: RunResults, rate: float, service: str | None = None, price: float | None = None
) -> Sizing:
    """`price` is for one host and hour, in place of those that the run has recorded."""
    name, hosts = _measured(results, service)
    capacities = {one: _capacity(one) for one in hosts}
    # A gateway spreads requests evenly, so the slowest host is the first to break the limits.
    slowest = min(hosts, key=capacities.__getitem__)
    width, rollout = slowest.host_count, Rollout(**slowest.service.get("rollout", {}))
    if price is None and (hourly := cost_per_hour(hosts)) is not None:
        price = hourly / sum(one.host_count for one in hosts)

    def need(units: int | None) -> Need | None:
        if units is None:
            return None
        return Need(units * width, None if price is None else round(units * width * price, 6))

    # Rounded first, or 2.1 / 0.3 would need an eighth host.
    least = max(1, math.ceil(round(rate / capacities[slowest], 9)))
    counts = (least, least + 1, with_wave_out(least, rollout), with_wave_out(least + 1, rollout))
    return Sizing(
        service=name,
        rate=rate,
        capacity=capacities[slowest],
        hosts_per_replica=width,
        limits=_limits(slowest.summary),
        rollout={"canary": rollout.canary, "wave": rollout.wave},
        needs=dict(zip(_PLANS, map(need, counts), strict=True)),
        warnings=list(_warnings(slowest, capacities)),
    )


def with_wave_out(serving: int, rollout: Rollout) -> int | None:
    """The fewest hosts of which so many serve while a rollout's largest wave is out."""
    shares = (share for share in (rollout.canary, rollout.wave) if share.endswith("%"))
    if any(int(share.removesuffix("%")) >= 100 for share in shares):
        return None
    hosts = serving
    while (enough := serving + max(sizes([rollout], hosts))) > hosts:
        hosts = enough
    return hosts


def print_sizing(console: Console, found: Sizing) -> None:
    width = found.hosts_per_replica
    unit = "A host" if width == 1 else f"A replica of {counted(width, 'host')}"
    limits = ", ".join(f"{LIMITED[key]} {amount(ms, 'ms')}" for key, ms in found.limits.items())
    console.print(one_line(f"{found.service} at {found.rate:,g} requests/s"), style="bold")
    console.print(f"{unit} holds {amount(found.capacity)} requests/s within the limits ({limits}).")
    is_priced = any(need and need.cost_per_hour is not None for need in found.needs.values())
    names = ["hosts", "cost an hour"] if is_priced else ["hosts"]
    table = new_table(Column(""), *(Column(name, justify="right") for name in names))
    for key, need in found.needs.items():
        cells = [f"{need.hosts:,}", f"{need.cost_per_hour or 0:,.2f}"] if need else ["-", "-"]
        table.add_row(_PLANS[key], *cells[: len(names)])
    console.print("", table, "")
    console.print("A rollout has canary: {canary} and wave: {wave}.".format(**found.rollout))
    if not found.needs["wave"]:
        console.print("That takes every host out at once. Lower it to serve through a rollout.")
    if not is_priced:
        console.print("For the cost, add --cost-per-hour.")
    for warning in found.warnings:
        console.print(one_line(warning, most=400), style="yellow", soft_wrap=True)


def _measured(results: RunResults, name: str | None) -> tuple[str, list[Measured]]:
    every = {n: [one for one in some if one.has_figures] for n, some in results.services.items()}
    if not (measured := {n: hosts for n, hosts in every.items() if hosts}):
        raise Failure(f"{results.name} has measured nothing. Name a run of bench, serve or load.")
    if name is None and len(measured) > 1:
        raise Failure(f"{results.name} has measured {', '.join(measured)}. Give --service.")
    name = name or next(iter(measured))
    if name not in measured:
        raise Failure(f'{results.name} has not measured "{name}". {suggest(name, measured)}')
    return name, measured[name]


def _limits(summary: Mapping[str, Any]) -> dict[str, float]:
    return dict(summary.get("limits") or USUAL_LIMITS)


def _is_searched(summary: Mapping[str, Any]) -> bool:
    return summary.get("scenario") == "server"


def _capacity(one: Measured) -> float:
    summary = one.summary
    if summary.get("outcome") in ("interrupted", "failed", "unfinished"):
        raise Failure(f"The benchmark of {one.host} did not finish. Measure again.")
    if _is_searched(summary):
        rate, fix = summary.get("sustained_rate"), "The run's report says why"
    else:
        loads: Sequence[Mapping[str, Any]] = [summary, *summary.get("sweep", [])]
        # The repeats overrule the sweep's one try at their concurrency.
        width = summary.get("max_concurrency")
        loads = [load for load in loads if load is summary or load["max_concurrency"] != width]
        held = (load["request_throughput"] for load in loads if holds(load, _limits(summary)))
        rate, fix = max(held, default=None), _SEARCH
    if not rate:
        raise Failure(f"No load on {one.host} is known to hold the latency limits. {fix}.")
    return float(rate)


def _warnings(slowest: Measured, capacities: Mapping[Measured, float]) -> Iterator[str]:
    summary = slowest.summary
    if _is_searched(summary):
        if "failing_rate" not in summary:
            yield "No rate that was tried broke the limits, so fewer hosts may do."
    elif summary.get("request_rate"):
        yield f"Only one rate was tried, so fewer hosts may do. {_SEARCH}."
    else:
        yield f"A closed loop has no bursts, so real traffic may need more hosts. {_SEARCH}."
    if (best := max(capacities.values())) > 1.1 * capacities[slowest]:
        yield f"This goes by the slowest, {slowest.host}. The fastest holds {amount(best)}."
    yield from (f"{slowest.host}: {text.rstrip('.')}." for text in summary.get("warnings", []))
