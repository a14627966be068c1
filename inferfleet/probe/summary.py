"""Figures from records, under the keys and definitions of `vllm bench serve`."""

from __future__ import annotations

import statistics
from collections import Counter
from typing import Any

from inferfleet.probe.client import Record
from inferfleet.probe.load import Load

LENGTH_TOLERANCE = 0.1


def summarize(records: list[Record], load: Load) -> dict[str, Any]:
    """Failures are counted, and take time, but add no tokens and no latencies."""
    good = [record for record in records if record.error is None]
    duration = max(r.start + r.duration for r in records) - min(r.start for r in records)
    output_tokens = sum(record.output_tokens for record in good)
    summary: dict[str, Any] = {
        "num_prompts": len(records),
        "completed": len(good),
        "failed": len(records) - len(good),
        "duration": duration,
        "total_output_tokens": output_tokens,
        "request_throughput": len(good) / duration,
        "output_throughput": output_tokens / duration,
    }
    if all(record.input_tokens is not None for record in good):
        input_tokens = sum(record.input_tokens or 0 for record in good)
        summary["total_input_tokens"] = input_tokens
        summary["total_token_throughput"] = (input_tokens + output_tokens) / duration
    for name, seconds in _latencies(good).items():
        summary.update(_spread(name, sorted(1000 * value for value in seconds)))
    if not load.output_tokens:
        # An embedding has no output tokens, and so no first one.
        summary = {k: v for k, v in summary.items() if "output" not in k and "ttft" not in k}
    summary["error_counts"] = dict(Counter(r.error for r in records if r.error).most_common(10))
    summary["warnings"] = _warnings(good, load)
    return summary


def _latencies(records: list[Record]) -> dict[str, list[float]]:
    return {
        "ttft": [record.arrivals[0] for record in records],
        "tpot": [
            (record.arrivals[-1] - record.arrivals[0]) / (record.output_tokens - 1)
            for record in records
            if record.output_tokens > 1
        ],
        "itl": [b - a for r in records for a, b in zip(r.arrivals, r.arrivals[1:])],
        "e2el": [record.arrivals[-1] for record in records],
    }


def _spread(name: str, ordered: list[float]) -> dict[str, float]:
    """Empty when there are no samples: what was not measured is absent, not zero."""
    if not ordered:
        return {}
    return {
        f"mean_{name}_ms": statistics.fmean(ordered),
        f"median_{name}_ms": _percentile(ordered, 50),
        f"std_{name}_ms": statistics.pstdev(ordered),
        f"p99_{name}_ms": _percentile(ordered, 99),
    }


def _percentile(ordered: list[float], percent: float) -> float:
    position = (len(ordered) - 1) * percent / 100
    below = int(position)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (position - below)


def _warnings(records: list[Record], load: Load) -> list[str]:
    warnings = []
    if any(record.estimated for record in records):
        warnings.append("the server reports no usage, so chunks were counted as tokens")
    for kind, asked, lengths in (
        ("prompts", load.input_tokens, [r.input_tokens for r in records if r.input_tokens]),
        ("replies", load.output_tokens, [r.output_tokens for r in records]),
    ):
        mean = statistics.fmean(lengths or [asked])
        if abs(mean - asked) > max(LENGTH_TOLERANCE * asked, 1):
            warnings.append(f"{kind} averaged {mean:.0f} tokens, not the {asked} asked for")
    return warnings
