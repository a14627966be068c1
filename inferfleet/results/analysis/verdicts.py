"""What a run has found, in words: first in its report, and last on the terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from inferfleet.probe.loadgen.mlperf.logs import complaint
from inferfleet.probe.stats.confidence import CONFIDENCE
from inferfleet.probe.stats.summary import UNSETTLED, exceeded, throughput
from inferfleet.results.analysis.cost import cost_per_hour, cost_per_million, priced_tokens
from inferfleet.results.analysis.figures import Fleetwide, margin, sustained_rate
from inferfleet.results.service_result import UNDER_OTHER_TRAFFIC
from inferfleet.results.storage.reader import Measured, RunResults
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.table import one_line

# A p99 of fewer is little more than the maximum.
FEW_SAMPLES = 100

LIMITED = {"ttft_ms": "first token", "tpot_ms": "each later token"}


@dataclass(frozen=True)
class Verdict:
    headline: str
    details: list[str]
    # What went wrong, and why the figures may mislead.
    faults: list[str]
    warnings: list[str]


def amount(value: float | None, unit: str = "") -> str:
    """With three digits or so. What was not measured is a dash."""
    if value is None:
        return "-"
    decimals = 0 if abs(value) >= 100 or not value else 1 if abs(value) >= 10 else 2
    text = f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:,.{decimals}f}"
    return f"{text} {unit}".strip()


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def verdict_on(service: Fleetwide) -> Verdict:
    faults = [*_by_cause(service, _faults), *_stragglers(service)]
    warnings = list(_by_cause(service, _warnings))
    # Nobody has promised the usual limits, which stand in where none are stated.
    is_stated = any(one.service.get("limits") for one in service.hosts)
    (faults if is_stated else warnings).extend(_over_limits(service))
    return Verdict(_headline(service), list(_details(service)), faults, warnings)


def print_verdicts(console: Console, results: RunResults) -> None:
    for name, hosts in results.services.items():
        verdict = verdict_on(Fleetwide(name, hosts))
        console.print(f"\n{one_line(verdict.headline)}", style="bold", soft_wrap=True)
        styles = {"": verdict.details, "red": verdict.faults, "yellow": verdict.warnings}
        for style, lines in styles.items():
            for line in lines:
                console.print(f"  {one_line(line, most=400)}", style=style, soft_wrap=True)
    console.print()


def _headline(service: Fleetwide) -> str:
    summary = service.summary
    where = f"on {counted(sum(one.host_count for one in service.hosts), 'host')}"
    commands = [one for one in service.everyone if "command" in one.summary]
    if not service.hosts:
        ran = f"its own benchmark command ran on {counted(len(commands), 'host')}"
        return f"{service.name}: {ran if commands else 'not measured'}"
    if service.is_server:
        return f"{service.name}: {_rate_found(service)}"
    noise = margin(service.repeats)
    within = f" ± {noise:.1%}" if noise is not None else ""
    return f"{service.name}: {amount(throughput(summary))} tokens/s{within} {where}"


def _rate_found(service: Fleetwide) -> str:
    rates = [sustained_rate(one.summary) for one in service.hosts]
    held, hosts = list(filter(None, rates)), counted(len(rates), "host")
    if held:
        some = f"{len(held):,} of " if len(held) < len(rates) else ""
        return f"{amount(sum(held))} requests/s hold the latency limits on {some}{hosts}"
    if None in rates:
        return f"no rate was confirmed on {hosts}"
    return f"no rate holds the latency limits on {hosts}"


def _details(service: Fleetwide) -> Iterator[str]:
    if not service.hosts:
        return
    summary, limits = service.summary, service.limits
    yield describe_load(service.hosts[0].summary, summary["completed"])
    names = LIMITED if "median_ttft_ms" in summary else {"e2el_ms": "Whole reply"}
    for key, name in names.items():
        if f"median_{key}" in summary:
            median, worst = (amount(summary[f"{which}_{key}"], "ms") for which in ("median", "p99"))
            limit = limits.get(key.replace("e2el", "ttft"))
            side = "over" if limit and summary[f"p99_{key}"] > limit else "within"
            side = "just over" if side == "over" and worst == amount(limit, "ms") else side
            against = f", {side} the limit of {amount(limit, 'ms')}" if limit else ""
            yield f"{name.capitalize()}: median {median}, p99 {worst}{against}."
        elif any(key in one.summary.get("unmeasured", ()) for one in service.hosts):
            limit = limits.get(key)
            against = f", so the limit of {amount(limit, 'ms')} has no verdict" if limit else ""
            yield f"{name.capitalize()}: not measured{against}."
    if "request_goodput" in summary:
        good, rate = (amount(summary[f"request_{key}"]) for key in ("goodput", "throughput"))
        tokens = f", at {amount(throughput(summary))} tokens/s" if service.is_server else ""
        yield f"Goodput: {good} of {rate} requests/s meet the limits{tokens}."
    yield from _cost(service.hosts)
    yield from _loadgen(service.hosts)
    if (joules := service.joules_per_token) is not None:
        yield f"Energy: {amount(joules)} J a token, of the cards alone."
    if (repeats := len(service.repeats)) > 1 and not service.is_server:
        yield f"± is the {CONFIDENCE:.0%} confidence interval of {repeats} repeats."
    if summary["completed"] < FEW_SAMPLES and "p99_e2el_ms" in summary:
        yield f"Of under {FEW_SAMPLES} requests, a p99 is little more than the slowest."


def _cost(hosts: Sequence[Measured]) -> Iterator[str]:
    if (hourly := cost_per_hour(hosts)) is None:
        if any(one.cost_per_hour for one in hosts):
            yield "Cost: no figure, as some hosts have no cost_per_hour."
    elif (cost := cost_per_million(hosts)) is not None:
        tokens = f"a million {priced_tokens(hosts)} within the limits"
        yield f"Cost: {amount(cost)} for {tokens}, at {hourly:,.2f} an hour."
    elif all("token_goodput" in one.summary for one in hosts):
        yield "Cost: no figure, as no request met the limits."
    else:
        yield "Cost: no figure, as the tokens within the limits were not counted."


def _loadgen(hosts: Sequence[Measured]) -> Iterator[str]:
    if tests := [one.summary["loadgen"] for one in hosts if "loadgen" in one.summary]:
        valid = sum(test["valid"] for test in tests)
        some = f"VALID on {valid:,} of {len(hosts):,} hosts" if valid else "not VALID"
        test = f"LoadGen {tests[0]['version']}, {tests[0]['scenario'].capitalize()} scenario"
        yield f"{test}: {'VALID' if valid == len(hosts) else some}. This is not an MLPerf result."
        figures = [f"{amount(sum(map(throughput, tests)))} tokens/s"]
        for key, name in LIMITED.items():
            if worst := max(test.get(f"p99_{key}", 0) for test in tests):
                figures.append(f"{name} p99 {amount(worst, 'ms')}")
        yield f"By LoadGen's count: {', '.join(figures)}."


def _over_limits(service: Fleetwide) -> list[str]:
    """By host, since the pooled p99 can hide one. It can also be over where no host's is."""

    def causes(summary: Mapping[str, Any], limits: Mapping[str, float]) -> Iterator[str]:
        for key in exceeded(summary, limits):
            name = LIMITED[key] if "median_ttft_ms" in summary else "whole reply"
            yield f"the p99 is over the limit of {amount(limits[key], 'ms')} ({name})"

    by_host = _by_cause(service, lambda one: causes(one.summary, one.summary.get("limits", {})))
    return list(by_host) or [f"Pooled: {text}." for text in causes(service.summary, service.limits)]


def describe_load(summary: Mapping[str, Any], requests: int) -> str:
    load, prompts = summary.get("workload"), summary.get("prompts")
    if not load:
        return f"{counted(requests, 'request')}."
    asked = f"from {prompts['file']}" if prompts else f"of {load['input_tokens']:,} tokens in"
    if load["output_tokens"]:
        asked += f" and {'up to ' if prompts else ''}{load['output_tokens']:,} out"
    rate, width = summary.get("request_rate"), summary.get("max_concurrency", load["concurrency"])
    pace = f"arriving at {amount(rate)} a second" if rate else f"{width:,} at a time"
    replicas = summary.get("replicas", 1)
    each = f" on each of a host's {replicas} replicas" if replicas > 1 else ""
    return f"{counted(requests, 'request')} {asked}, {pace}{each}."


def _by_cause(service: Fleetwide, causes_of: Callable[[Measured], Iterator[str]]) -> Iterator[str]:
    hosts: dict[str, list[str]] = {}
    for one in service.everyone:
        for cause in causes_of(one):
            hosts.setdefault(cause, []).append(one.host)
    for cause, some in hosts.items():
        is_all = len(some) == len(service.everyone) > 1
        yield f"{'All hosts' if is_all else name_hosts(some)}: {cause.rstrip('.')}."


def _faults(one: Measured) -> Iterator[str]:
    summary = one.summary
    if summary.get("failed"):
        commonest = next(iter(summary.get("error_counts", {})), "no reason was given")
        yield f"{summary['failed']:,} of {summary['num_prompts']:,} requests failed: {commonest}"
    if "loadgen" in summary and not summary["loadgen"]["valid"]:
        yield complaint(summary["loadgen"])
    if summary.get("gate"):
        yield f'release {summary["release"]} failed gate "{summary["gate"]}"'
    if summary.get("outcome") == "interrupted":
        yield "its benchmark was interrupted, and the requests that were under way are left out"
    if summary.get("outcome") in ("failed", "unfinished"):
        yield f"its benchmark {'failed' if summary['outcome'] == 'failed' else 'has not ended'}"


def _stragglers(service: Fleetwide) -> Iterator[str]:
    for host, loss in sorted(service.stragglers.items(), key=lambda pair: -pair[1]):
        yield f"{host} is a straggler: {loss:.0%} below the median of the hosts like it."


def _warnings(one: Measured) -> Iterator[str]:
    summary = one.summary
    warnings = summary.get("warnings", [])
    yield from warnings
    if summary.get("other_traffic") and UNDER_OTHER_TRAFFIC not in warnings:
        yield "it was measured under other traffic"
    if summary.get("warm_up", {}).get("settled") is False and one.has_figures:
        yield UNSETTLED
    for entry in summary.get("sweep", []):
        if entry["failed"]:
            commonest = next(iter(entry["error_counts"]))
            yield f"at concurrency {entry['max_concurrency']}, requests failed: {commonest}"
    is_judged = all(entry["holds"] is not None for entry in summary.get("search", []))
    if "sustained_rate" in summary and "failing_rate" not in summary and is_judged:
        yield "no rate that was tried broke the limits, so the highest is higher still"
