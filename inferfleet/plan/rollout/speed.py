"""Decides from measurements whether a release is fast enough, or must be measured again."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferfleet.fleet.schema.workloads import Limits
from inferfleet.probe.stats.confidence import t_quantile
from inferfleet.probe.stats.summary import p99, throughput

Summary = Mapping[str, Any]

# Nothing is condemned on fewer clean measurements, and nothing is measured more often.
LEAST_TO_CONDEMN, MOST = 3, 5
# The scheduler alone can add this to a benchmark, which matters only to the shortest.
JITTER_SECONDS = 0.05
CERTAINTY = 0.99
# Replies whose lengths differ by less than this share are alike.
ALIKE = 0.05
_LATENCIES = {"ttft_ms": "time to first token", "tpot_ms": "time per output token"}


@dataclass(frozen=True)
class Baseline:
    release: str
    throughput: float
    # The mean length of its replies, where that is known.
    reply_tokens: float | None = None


@dataclass(frozen=True)
class Finding:
    """A gate that no measurement has passed."""

    gate: str
    text: str
    # False while noise or other traffic could explain it.
    is_certain: bool


def clean(attempts: Sequence[Summary]) -> list[Summary]:
    return [summary for summary in attempts if not summary.get("other_traffic")]


def findings(
    attempts: Sequence[Summary], limits: Limits, baseline: Baseline | None, allowed: float | None
) -> list[Finding]:
    """`allowed` is the share of the baseline that may be lost."""
    found = [_latency(attempts, key, getattr(limits, key)) for key in _LATENCIES]
    if baseline and allowed is not None:
        found.append(_slowdown(attempts, baseline, allowed))
    return [finding for finding in found if finding]


def reply_tokens(summary: Summary) -> float | None:
    """None for embeddings."""
    tokens = summary.get("total_output_tokens")
    return tokens / summary["completed"] if tokens is not None and summary["completed"] else None


def unlike_lengths(summary: Summary, baseline: Baseline) -> str | None:
    """Says so if the replies' lengths differ, as throughput falls with them at any speed."""
    now, before = reply_tokens(summary), baseline.reply_tokens
    if now is None or not before or abs(now - before) <= ALIKE * before:
        return None
    return (
        f"its replies were {'shorter' if now < before else 'longer'}: {now:,.0f} tokens on "
        f"average, against {before:,.0f} for release {baseline.release}. So the two throughputs "
        "cannot be compared."
    )


def is_worth_repeating(attempts: Sequence[Summary]) -> bool:
    """Not once so many were disturbed that the rest could condemn nothing."""
    left = MOST - len(attempts)
    return left > 0 and len(clean(attempts)) + left >= LEAST_TO_CONDEMN


def unmeasured_limits(attempts: Sequence[Summary], limits: Limits) -> list[str]:
    """A warning for each limit that no measurement has a figure for."""
    return [
        f"workload.limits.{key} is not applied: the {_LATENCIES[key]} was not measured, as "
        f"{attempts[-1].get('unmeasured', {}).get(key, 'the replies came in one piece')}."
        for key in limits.given
        if all(p99(one, key) is None for one in attempts)
    ]


def _latency(attempts: Sequence[Summary], key: str, limit: float | None) -> Finding | None:
    attempts = [one for one in attempts if p99(one, key) is not None]
    best = min((p99(one, key) or 0 for one in attempts), default=0)
    if limit is None or best <= limit:
        return None
    text = (
        f"p99 {_LATENCIES[key]} was {best:,.1f} ms at best in {len(attempts)} measurements, and "
        f"workload.limits allows {limit:g}."
    )
    return Finding("latency", text, len(clean(attempts)) >= LEAST_TO_CONDEMN)


def _slowdown(attempts: Sequence[Summary], baseline: Baseline, allowed: float) -> Finding | None:
    floor = baseline.throughput * (1 - allowed)
    if any(_at_best(summary, baseline) >= floor for summary in attempts):
        return None
    rates = [_at_equal_length(summary, baseline) for summary in clean(attempts) or attempts]
    mean = statistics.fmean(rates)
    text = (
        f"it is {1 - mean / baseline.throughput:.0%} slower: {mean:,.1f} tokens/s in {len(rates)} "
        f"measurements, against {baseline.throughput:,.1f} for release {baseline.release}. "
        f"rollout.max_slowdown allows {allowed:.0%}."
    )
    if any(_at_equal_length(one, baseline) > (1 + ALIKE) * throughput(one) for one in attempts):
        length = baseline.reply_tokens
        text += f" Its replies were shorter, and each counts as {length:,.0f} tokens."
    has_enough = len(clean(attempts)) >= LEAST_TO_CONDEMN
    if not has_enough or not min(rates):
        return Finding("slowdown", text, has_enough)
    # The baseline is one draw with as much noise as these, which widens the margin.
    logs, count = list(map(math.log, rates)), len(rates)
    margin = t_quantile(CERTAINTY, count - 1) * statistics.stdev(logs) * math.sqrt(1 + 1 / count)
    # Beyond noise it is slower than the baseline, and in every measurement slower than allowed.
    is_certain = statistics.fmean(logs) + margin < math.log(baseline.throughput)
    return Finding("slowdown", text, is_certain)


def _at_equal_length(summary: Summary, baseline: Baseline) -> float:
    """The most that it could have done with replies as long as the baseline's."""
    if not baseline.reply_tokens or reply_tokens(summary) is None:
        return throughput(summary)
    return max(throughput(summary), summary["request_throughput"] * baseline.reply_tokens)


def _at_best(summary: Summary, baseline: Baseline) -> float:
    seconds = float(summary["duration"])
    return _at_equal_length(summary, baseline) * seconds / max(seconds - JITTER_SECONDS, 1e-9)
