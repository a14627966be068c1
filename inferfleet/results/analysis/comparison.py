"""Two runs side by side: what changed in the set-up, and what in the figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from inferfleet.errors import Failure
from inferfleet.results.analysis.changes import (
    ASSUMED_NOISE,
    BETTER,
    TOLERANCE,
    WORSE,
    Change,
    changes,
    of_cost,
    of_loadgen,
)
from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.analysis.setups import differences, grouped
from inferfleet.results.analysis.verdicts import amount, verdict_on
from inferfleet.results.storage.reader import Measured, RunResults
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.table import new_table, one_line


@dataclass
class Comparison:
    """Of one service."""

    service: str
    setup: list[str] = field(default_factory=list)
    figures: list[Change] = field(default_factory=list)
    # Hosts that the later run has, and could not measure.
    unmeasured: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_regression(self) -> bool:
        return bool(self.unmeasured) or any(one.verdict == WORSE for one in self.figures)

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "regression": self.is_regression}


def compare(
    before: RunResults, after: RunResults, tolerance: float = TOLERANCE
) -> list[Comparison]:
    """Raises Failure where the two did not measure the same thing."""
    old = {n: one for n, hosts in before.services.items() if (one := Fleetwide(n, hosts)).hosts}
    new = {name: Fleetwide(name, hosts) for name, hosts in after.services.items()}
    if not old:
        raise Failure(f"{before.name} has measured nothing. Name a run of bench, serve or load.")
    if len(old) == len(new) == 1:
        return [_compare(*pair, tolerance) for pair in zip(old.values(), new.values(), strict=True)]
    if not (shared := [name for name in old if name in new]):
        raise Failure(f"{before.name} and {after.name} have no service in common.")
    alone = [Comparison(name, notes=["Only one of the runs has it."]) for name in {*old} ^ {*new}]
    return [*(_compare(old[name], new[name], tolerance) for name in shared), *alone]


def print_comparison(console: Console, found: Comparison) -> None:
    console.print(f"\n{one_line(found.service)}", style="bold")
    if found.figures:
        console.print("Set-up:" if found.setup else "Set-up: the same, as far as both record it.")
    for line in found.setup:
        console.print(f"  {one_line(line, most=400)}", soft_wrap=True)
    names = ("before", "after", "change", "noise allows")
    table = new_table(Column(""), *(Column(name, justify="right") for name in names), Column(""))
    for one in found.figures:
        low, high = one.bounds or (0, 0)
        table.add_row(
            one.name,
            amount(one.before),
            amount(one.after),
            "-" if one.share is None else f"{one.share:+.1%}",
            f"{low - 1:+.1%} to {high - 1:+.1%}" if one.bounds else "-",
            Text(one.verdict, style={WORSE: "red", BETTER: "green"}.get(one.verdict, "")),
        )
    if found.figures:
        console.print("", table)
    if found.unmeasured:
        console.print(f"Not measured after: {one_line(name_hosts(found.unmeasured))}", style="red")
    for note in found.notes:
        console.print(one_line(note, most=400), style="yellow", soft_wrap=True)


def _compare(before: Fleetwide, after: Fleetwide, tolerance: float) -> Comparison:
    if any("command" in one.summary for one in after.everyone):
        raise Failure(f"{after.name} was measured by its own command, whose files are not read.")
    found = Comparison(after.name)
    had = {one.host for one in before.hosts}
    lacking = (one for one in after.everyone if not one.has_figures)
    found.unmeasured = [one.host for one in lacking if one.host in had or not after.hosts]
    if not after.hosts:
        return found
    for other in (*before.hosts, *after.hosts):
        if unlike := list(_unlike(before.hosts[0].summary, other.summary)):
            cause = f"{after.name}: the workloads differ, so the figures say nothing of each other."
            raise Failure("\n  ".join([cause, *unlike]) + "\nMeasure both with the same workload.")
    found.setup = list(dict.fromkeys(_setup_changes(before.hosts, after.hosts)))
    sides = (before.hosts, after.hosts)
    found.figures = [*changes(*sides, tolerance), *of_loadgen(*sides), *of_cost(*sides)]
    if len(before.repeats) == len(after.repeats) == 1 and not before.is_server:
        assumed = f"{ASSUMED_NOISE:.0%} is assumed for throughput, and latencies are not judged"
        found.notes.append(f"Neither run has repeats to tell its noise by, so {assumed}.")
    for when, side in (("Before", before), ("After", after)):
        verdict = verdict_on(side)
        found.notes += [f"{when}: {line}" for line in verdict.faults + verdict.warnings]
    return found


def _setup_changes(before: Sequence[Measured], after: Sequence[Measured]) -> Iterator[str]:
    old, new = ([one.host for one in side] for side in (before, after))
    if set(old) != set(new):
        yield f"Hosts: {name_hosts(old)} -> {name_hosts(new)}"
    earlier = {host: setup for setup, hosts in grouped(before).items() for host in hosts}
    usual = next(iter(earlier.values()))
    for setup, hosts in grouped(after).items():
        for was in dict.fromkeys(earlier.get(host, usual) for host in hosts):
            some = [host for host in hosts if earlier.get(host, usual) == was]
            where = f"  (on {name_hosts(some)})" if len(some) < len(new) else ""
            yield from (line + where for line in differences(was, setup))


def _unlike(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[str]:
    """What a summary from an earlier release does not record is taken to be the same."""
    ours, theirs = _workload(one), _workload(other)
    # More replicas with less load on each is the same load, and so is more of them with as much.
    for key in ("concurrency", "requests"):
        totals = {
            (w.get(key) or 0) * s.get("replicas", 1) for w, s in ((ours, one), (theirs, other))
        }
        if len(totals) == 1:
            theirs[key] = ours.get(key)
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        yield f"{key}: {ours[key] or 'none'} against {theirs[key] or 'none'}"


def _workload(summary: Mapping[str, Any]) -> dict[str, Any]:
    if not summary.get("workload"):
        raise Failure("A run does not say what its workload was. Name one of bench, serve or load.")
    prompts, scenario = summary.get("prompts"), summary.get("scenario", "offline")
    facts = {"rate": None, **summary["workload"], "scenario": scenario}
    facts["prompts"] = f"those with digest {prompts['digest']}" if prompts else "synthetic"
    if "api" in summary:
        # TGI's own route asks for the same work.
        facts["api"] = summary["api"].replace("tgi", "completions")
        facts["request fields"] = summary.get("request")
    return facts | ({"limits": summary["limits"]} if scenario == "server" else {})
