"""A service's figures across its hosts, and the hosts that lag behind their equals."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inferfleet.probe.stats.confidence import interval
from inferfleet.probe.stats.summary import latencies, throughput
from inferfleet.probe.stats.tally import Tally
from inferfleet.results.storage.reader import Measured, pooled

# A straggler has lost this share, and is this many of its peers' deviations below them.
LEAST_LOSS, DEVIATIONS = 0.05, 3
# With fewer peers their spread is unknown, and this loss is required.
ENOUGH_PEERS, LEAST_LOSS_AMONG_FEW = 4, 0.10

_ADDED = (
    *("num_prompts", "completed", "failed", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "request_goodput", "output_throughput", "total_token_throughput"),
    *("token_goodput", "sustained_rate"),
)


@dataclass
class Fleetwide:
    name: str
    everyone: Sequence[Measured]

    @cached_property
    def hosts(self) -> list[Measured]:
        return [one for one in self.everyone if one.has_figures]

    @cached_property
    def tally(self) -> Tally | None:
        return pooled(self.hosts)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Rates are added, and percentiles come from the pooled records."""
        summaries = [one.summary for one in self.hosts]
        if len(summaries) == 1:
            return summaries[0]
        shared = (key for key in _ADDED if summaries and all(key in one for one in summaries))
        total = {key: sum(one[key] for one in summaries) for key in shared}
        spread = latencies(self.tally) if self.tally else {}
        return total | {k: v for k, v in spread.items() if is_measured(k, summaries)}

    @property
    def limits(self) -> dict[str, float]:
        return dict(self.hosts[0].summary.get("limits", {})) if self.hosts else {}

    @property
    def is_server(self) -> bool:
        return any(one.summary.get("scenario") == "server" for one in self.hosts)

    @property
    def repeats(self) -> list[float]:
        """The whole fleet's throughput in each."""
        rounds = zip(*(one.repeats for one in self.hosts), strict=False)
        return [sum(map(throughput, summaries)) for summaries in rounds]

    @property
    def joules_per_token(self) -> float | None:
        each = [one.summary.get("telemetry", {}).get("joules_per_token") for one in self.hosts]
        if not each or None in each:
            return None
        return statistics.fmean(each, [throughput(one.summary) for one in self.hosts])

    @cached_property
    def stragglers(self) -> dict[str, float]:
        """The share by which each is below the median of the hosts that have its hardware."""
        found = {}
        for one in self.hosts:
            equals = (other for other in self.hosts if _kind(other) == _kind(one))
            peers = [merit(other.summary) for other in equals if other is not one]
            if peers and (usual := statistics.median(peers)):
                loss = 1 - merit(one.summary) / usual
                if loss > _notable_loss(peers) and _at_best(one) < usual:
                    found[one.host] = loss
        return found


def merit(summary: Mapping[str, Any]) -> float:
    """What a scenario is after: the rate that holds its limits, or throughput."""
    is_server = summary.get("scenario") == "server"
    rate = summary.get("sustained_rate", summary.get("unconfirmed_rate", 0))
    return float(rate if is_server else throughput(summary))


def sustained_rate(summary: Mapping[str, Any]) -> float | None:
    """Zero if no rate holds the limits, and None if the search has left that open."""
    is_open = (
        "unconfirmed_rate" in summary
        or summary.get("outcome") == "interrupted"
        or summary.get("search") == []
        or any(entry["holds"] is None for entry in summary.get("search", []))
    )
    rate: float | None = summary.get("sustained_rate", None if is_open else 0)
    return rate


def is_measured(key: str, summaries: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a latency may be pooled from these hosts' records."""
    lacking = [one for one in summaries if key not in one]
    return len(lacking) < len(summaries) and not any("unmeasured" in one for one in lacking)


def margin(values: Sequence[float]) -> float | None:
    """Half of the confidence interval, as a share of the mean."""
    mean = statistics.fmean(values or [0])
    return interval(values)[1] / mean - 1 if len(values) > 1 and mean else None


def _kind(one: Measured) -> object:
    hardware = one.machine.get("hardware") or {}
    cpu = None if hardware.get("cards") else (one.machine.get("machine") or {}).get("cpu")
    cards = sum(map(len, one.service.get("cards", [])))
    return hardware.get("model"), cards, cpu, one.summary.get("workload")


def _notable_loss(peers: Sequence[float]) -> float:
    if len(peers) < ENOUGH_PEERS:
        return LEAST_LOSS_AMONG_FEW
    usual = statistics.median(peers)
    # The median deviation, scaled to a standard one, which other stragglers do not widen.
    deviation = 1.4826 * statistics.median(abs(peer - usual) for peer in peers)
    return max(LEAST_LOSS, DEVIATIONS * deviation / usual)


def _at_best(one: Measured) -> float:
    if one.summary.get("scenario") == "server":
        return float(one.summary.get("failing_rate", float("inf")))
    rates = list(map(throughput, one.repeats))
    return interval(rates)[1] if len(rates) > 2 else max(rates)
