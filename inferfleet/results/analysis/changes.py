"""Whether a figure has changed between two benchmarks by more than their noise."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inferfleet.probe.stats.confidence import CONFIDENCE, ratio_interval
from inferfleet.probe.stats.summary import latencies, throughput
from inferfleet.probe.stats.tally import Tally
from inferfleet.results.analysis.cost import cost_per_hour, cost_per_million, priced_tokens
from inferfleet.results.analysis.figures import is_measured, sustained_rate
from inferfleet.results.storage.reader import Measured

TOLERANCE = 0.05
# Four latencies are judged. At this, their false alarms and throughput's add up to under 5%.
LATENCY_CONFIDENCE = 0.99
# Taken for one measurement's throughput, where there are no repeats to tell.
ASSUMED_NOISE = 0.03
# Below this, a difference is the client's own.
LEAST_MS = 1

WORSE, BETTER, NOT_JUDGED = "worse", "better", "not judged"
_LATENCIES = {
    "median_ttft_ms": "first token, median (ms)",
    "p99_ttft_ms": "first token, p99 (ms)",
    "median_tpot_ms": "each token, median (ms)",
    "p99_tpot_ms": "each token, p99 (ms)",
}
_OF_EMBEDDINGS = {"median_e2el_ms": "reply, median (ms)", "p99_e2el_ms": "reply, p99 (ms)"}


@dataclass(frozen=True)
class Change:
    key: str
    name: str
    # None where that run could not measure it.
    before: float | None
    after: float | None
    # What after / before may be, given the noise; None where that is unknown.
    bounds: tuple[float, float] | None
    verdict: str

    @property
    def share(self) -> float | None:
        return self.after / self.before - 1 if self.before and self.after is not None else None


def changes(
    before: Sequence[Measured], after: Sequence[Measured], tolerance: float = TOLERANCE
) -> list[Change]:
    """The first is of the figure that the scenario is after. Rates are for each host."""
    sides = (before, after)
    if before[0].summary.get("scenario") == "server":
        return [_of_rate(before, after, tolerance), _of_failures(before, after)]
    old, new = map(_throughputs, sides)
    bounds = _bounds(old, new, CONFIDENCE) or _assumed_bounds(old, new, min(map(len, sides)))
    key = "output" if "output_throughput" in before[0].summary else "total_token"
    found = [_change(f"{key}_throughput", "tokens/s of a host", old, new, bounds, tolerance, False)]
    return [*found, *_of_latencies(before, after, tolerance), _of_failures(before, after)]


def of_cost(before: Sequence[Measured], after: Sequence[Measured]) -> Iterator[Change]:
    """It is not judged: throughput and latency are, and a new price is no regression."""
    if cost_per_hour(before) and cost_per_hour(after):
        name = f"cost of a million {priced_tokens(before)}"
        old, new = map(cost_per_million, (before, after))
        yield Change("cost_per_million_tokens", name, old, new, None, NOT_JUDGED)


def of_loadgen(before: Sequence[Measured], after: Sequence[Measured]) -> Iterator[Change]:
    if all("loadgen" in one.summary for one in (*before, *after)):
        old, new = (
            100 * statistics.fmean(one.summary["loadgen"]["valid"] for one in side)
            for side in (before, after)
        )
        verdict = WORSE if new < old else BETTER if new > old else "the same"
        yield Change("loadgen_valid", "VALID under LoadGen (% of hosts)", old, new, None, verdict)


def in_flight(summary: Mapping[str, Any]) -> int:
    return int((summary.get("max_concurrency") or 0) * summary.get("replicas", 1))


def _throughputs(hosts: Sequence[Measured]) -> list[float]:
    rounds = zip(*(one.repeats for one in hosts), strict=False)
    return [statistics.fmean(map(throughput, summaries)) for summaries in rounds]


def _of_latencies(
    before: Sequence[Measured], after: Sequence[Measured], tolerance: float
) -> Iterator[Change]:
    """Only where both were at one concurrency, which `offline` is free to choose."""
    loads = [{in_flight(one.summary) for one in side} for side in (before, after)]
    names = _LATENCIES if "median_ttft_ms" in before[0].summary else _OF_EMBEDDINGS
    sides = [(hosts, _latency_repeats(hosts)) for hosts in (before, after)]
    for key, name in names.items():
        old, new = (
            [repeat[key] for repeat in repeats if key in repeat]
            if is_measured(key, [one.summary for one in hosts])
            else []
            for hosts, repeats in sides
        )
        if old and new:
            bounds = _bounds(old, new, LATENCY_CONFIDENCE) if loads[0] == loads[1] else None
            least = max(tolerance, LEAST_MS / max(statistics.fmean(old), 1e-6))
            yield _change(key, name, old, new, bounds, least, is_cost=True)
        elif (old or new) and any("unmeasured" in one.summary for one in (*before, *after)):
            was, now = (statistics.fmean(side) if side else None for side in (old, new))
            yield Change(key, name, was, now, None, NOT_JUDGED)


def _latency_repeats(hosts: Sequence[Measured]) -> list[dict[str, float]]:
    if len(hosts) == 1:
        return hosts[0].repeats
    return [
        latencies(Tally.of(each)) for each in zip(*(one.tallies for one in hosts), strict=False)
    ]


def _bounds(old: list[float], new: list[float], confidence: float) -> tuple[float, float] | None:
    can_tell = len(old) + len(new) > 2 and min(*old, *new) > 0
    return ratio_interval(old, new, confidence) if can_tell else None


def _assumed_bounds(old: list[float], new: list[float], hosts: int) -> tuple[float, float] | None:
    if not (base := statistics.fmean(old)):
        return None
    deviations = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    ratio = statistics.fmean(new) / base
    spread = math.exp(deviations * ASSUMED_NOISE * math.sqrt(2 / hosts))
    return ratio / spread, ratio * spread


def _change(
    key: str,
    name: str,
    old: list[float],
    new: list[float],
    bounds: tuple[float, float] | None,
    tolerance: float,
    is_cost: bool,
) -> Change:
    before, after = statistics.fmean(old), statistics.fmean(new)
    if bounds is None:
        verdict = NOT_JUDGED
    elif bounds[0] <= 1 <= bounds[1]:
        verdict = "within noise"
    elif abs(after - before) <= tolerance * before:
        verdict = "within tolerance"
    else:
        verdict = WORSE if (after > before) == is_cost else BETTER
    return Change(key, name, before, after, bounds, verdict)


def _of_rate(before: Sequence[Measured], after: Sequence[Measured], tolerance: float) -> Change:
    """A search only places the highest rate between one that held and one that failed."""

    def mean(hosts: Sequence[Measured], key: str, otherwise: float) -> float:
        return statistics.fmean(one.summary.get(key, otherwise) for one in hosts)

    name = "requests/s of a host"
    old, new = (mean(side, "sustained_rate", 0) for side in (before, after))
    old_top, new_top = (mean(side, "failing_rate", 1e9) for side in (before, after))
    # Near the limit a trial holds or fails by chance, which blurs each end.
    blur = 1 + 2 * ASSUMED_NOISE
    bounds = (new / old_top / blur, min(new_top / max(old, 1e-9) * blur, 1e3))
    change = _change("sustained_rate", name, [old], [new], bounds, tolerance, False)
    was, now = (
        None if None in (sustained_rate(one.summary) for one in side) else rate
        for side, rate in ((before, old), (after, new))
    )
    if None not in (was, now):
        return change
    # A rate that has failed still bounds one that was not found.
    verdict = change.verdict if change.verdict in (WORSE, BETTER) else NOT_JUDGED
    return replace(change, before=was, after=now, bounds=None, verdict=verdict)


def _of_failures(before: Sequence[Measured], after: Sequence[Measured]) -> Change:
    """Any failure counts where there was none. Otherwise their share must double."""

    def percent(hosts: Sequence[Measured]) -> float:
        failed = sum(one.summary.get("failed", 0) for one in hosts)
        done = sum(one.summary.get("completed", 0) for one in hosts)
        return float(100 * failed / max(failed + done, 1))

    old, new = percent(before), percent(after)
    alike = "the same" if old == new else "within tolerance"
    verdict = WORSE if new > 2 * old else BETTER if old > 2 * new else alike
    return Change("failed", "failed requests (%)", old, new, None, verdict)
