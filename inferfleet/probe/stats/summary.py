"""Figures from records, under the keys and definitions of `vllm bench serve`."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any

from inferfleet.probe.stats.buffering import BUFFERED
from inferfleet.probe.stats.presets import PRESETS
from inferfleet.probe.stats.tally import Tally

LATENCIES = ("ttft", "tpot", "itl", "e2el")
UNSETTLED = "its latency was still falling when the warm-up ended"
USUAL_LIMITS = PRESETS["llama2-70b"]


def figures(tally: Tally, limits: Mapping[str, float], embeds: bool = False) -> dict[str, Any]:
    """What was not measured is absent, not zero."""
    duration, output_tokens = tally.duration, tally.output_tokens
    summary: dict[str, Any] = {
        "num_prompts": tally.completed + tally.failed,
        "completed": tally.completed,
        "failed": tally.failed,
        "duration": duration,
        "total_output_tokens": output_tokens,
        "request_throughput": tally.completed / duration,
        "request_goodput": tally.within(limits) / duration,
        "output_throughput": output_tokens / duration,
    }
    if len(tally.input_lengths) == tally.completed:
        input_tokens = sum(tally.input_lengths)
        summary["total_input_tokens"] = input_tokens
        summary["total_token_throughput"] = (input_tokens + output_tokens) / duration
    lengths = tally.input_lengths if embeds else tally.output_lengths
    if len(lengths) == tally.completed:
        summary["token_goodput"] = sum(compress(lengths, tally.meeting(limits))) / duration
    summary.update(latencies(tally))
    left_out = []
    if tally.distortion:
        summary["unmeasured"] = {"tpot_ms": tally.distortion}
        left_out += ["tpot", "itl"] if tally.distortion == BUFFERED else ["tpot"]
        if "tpot_ms" in limits:
            left_out.append("goodput")
    elif summary.get("median_tpot_ms") == 0:
        # Replies so short or so fast that each was read at once.
        left_out.append("tpot")
    if embeds:
        # An embedding has no output tokens, and so no first one.
        left_out += ["output", "ttft"]
    summary = {k: v for k, v in summary.items() if not any(name in k for name in left_out)}
    return {**summary, "error_counts": dict(tally.errors.most_common(10))}


def latencies(tally: Tally) -> dict[str, float]:
    found = {}
    for name in LATENCIES:
        if spread := tally.spread(name):
            found[f"mean_{name}_ms"] = spread.mean_ms
            found[f"median_{name}_ms"] = spread.percentile_ms(50)
            found[f"std_{name}_ms"] = spread.deviation_ms
            found[f"p99_{name}_ms"] = spread.percentile_ms(99)
    return found


def throughput(summary: Mapping[str, Any]) -> float:
    """Tokens a second that came out or, for embeddings, that went in."""
    return float(summary.get("output_throughput", summary.get("total_token_throughput", 0)))


def p99(summary: Mapping[str, Any], limit: str) -> float | None:
    """The figure that a limit applies to. An embedding's first token is its whole reply."""
    fallback = summary.get("p99_e2el_ms") if limit == "ttft_ms" else None
    figure: float | None = summary.get(f"p99_{limit}", fallback)
    return figure


def unjudged(summary: Mapping[str, Any], limits: Mapping[str, float]) -> list[str]:
    """The limits whose figure could not be measured."""
    return [key for key in limits if key in summary.get("unmeasured", ())]


def exceeded(summary: Mapping[str, Any], limits: Mapping[str, float]) -> list[str]:
    """The limits that their p99 is over."""
    return [key for key, limit in limits.items() if (p99(summary, key) or 0) > limit]


def holds(summary: Mapping[str, Any], limits: Mapping[str, float]) -> bool | None:
    """None if it breaks no limit, but one could not be judged."""
    is_valid = summary.get("loadgen", {}).get("valid", True)
    if summary["failed"] or exceeded(summary, limits) or not is_valid:
        return False
    return None if unjudged(summary, limits) else True
