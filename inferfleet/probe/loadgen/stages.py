"""A load that has been run, and its summary: the figures, and the warnings about them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.sampler import Observations
from inferfleet.probe.loadgen.workers import FULL
from inferfleet.probe.stats.summary import figures
from inferfleet.probe.stats.tally import Tally
from inferfleet.probe.stats.telemetry import speculation_figures, telemetry_figures

LENGTH_TOLERANCE = 0.1
# Delays of the client's own count when they pass this, and a tenth of the time to the first token.
NOTABLE_LAG_MS = 10
# A shorter load says nothing about the client, which is busy while it opens its streams.
NOTABLE_SECONDS = 1
REPLAYED_SHARE = 0.2


@dataclass(frozen=True)
class Stage:
    number: int
    load: Load
    # Of all replicas.
    tally: Tally
    # The longest that a replica has kept all its requests waiting, in seconds.
    silence: float
    # The client's processes, the share of a core that the busiest took, and how late it ran.
    processes: int
    busy: float
    lag: float
    seen: Observations


def summarize(
    stages: Sequence[Stage], limits: Mapping[str, float], is_synthetic: bool = True
) -> dict[str, Any]:
    """Of stages with the same load, pooled."""
    load, tally = stages[0].load, Tally.of(stage.tally for stage in stages)
    windows = [stage.seen.ticks for stage in stages]
    asked = {"max_concurrency": load.concurrency, "request_rate": load.rate}
    summary: dict[str, Any] = {key: value for key, value in asked.items() if value}
    summary.update(figures(tally, limits, embeds=not load.output_tokens))
    summary.update(speculation_figures(windows))
    tokens = tally.output_tokens if load.output_tokens else sum(tally.input_lengths)
    if telemetry := telemetry_figures(windows, tally.duration, tokens):
        summary["telemetry"] = telemetry
    if None not in (others := [stage.seen.other_traffic for stage in stages]):
        summary["other_traffic"] = any(others)
    summary["client"] = {
        "processes": max(stage.processes for stage in stages),
        "busy": round(max(stage.busy for stage in stages), 3),
        "lag_ms": round(1000 * max(stage.lag for stage in stages), 3),
    }
    if load.rate and tally.completed:
        summary["client"]["p99_send_lag_ms"] = tally.spread("lag").percentile_ms(99)
    summary["warnings"] = [
        *_about_lengths(tally, load, is_synthetic),
        *_about_client(summary, load, max(stage.tally.duration for stage in stages)),
        *_about_engine(summary, stages, is_synthetic),
    ]
    if tally.distortion:
        summary["warnings"].append(
            f"{tally.distortion}. So the time per output token was not measured, and the time to "
            "the first token includes the wait for them"
        )
    return summary


def _about_lengths(tally: Tally, load: Load, is_synthetic: bool) -> Iterator[str]:
    if tally.is_estimated:
        yield "the server reports no usage, so chunks were counted as tokens"
    lengths: list[tuple[str, float, float | None]] = []
    if is_synthetic:
        lengths.append(("prompts", load.input_tokens, tally.mean_input))
    if count := tally.completed:
        lengths.append(("replies", tally.asked_tokens / count, tally.output_tokens / count))
    for kind, asked, mean in lengths:
        if mean is not None and abs(mean - asked) > max(LENGTH_TOLERANCE * asked, 1):
            yield f"{kind} averaged {mean:.0f} tokens, not the {asked:.0f} asked for"


def _about_client(summary: Mapping[str, Any], load: Load, seconds: float) -> Iterator[str]:
    client = summary["client"]
    notable = max(NOTABLE_LAG_MS, _first_output_ms(summary) / 10)
    late = client.get("p99_send_lag_ms", 0)
    cause = None
    if seconds >= NOTABLE_SECONDS and client["busy"] > FULL:
        cause = f"a process of it took {client['busy']:.0%} of a core"
    elif seconds >= NOTABLE_SECONDS and client["lag_ms"] > notable:
        cause = f"it waited {client['lag_ms']:.0f} ms for a core, on average"
    elif late > 2 * notable and not load.concurrency:
        cause = f"requests went out up to {late:.0f} ms late"
    if cause:
        yield f"the client was the bottleneck: {cause}. The server may be faster than this"
    if late > 2 * notable and load.concurrency:
        yield (
            f"requests waited up to {late:.0f} ms for one of the {load.concurrency} places in "
            "flight, which counts in their latency"
        )


def _about_engine(
    summary: Mapping[str, Any], stages: Sequence[Stage], is_synthetic: bool
) -> Iterator[str]:
    telemetry = summary.get("telemetry", {})
    silence = max(stage.silence for stage in stages)
    usual = max(5 * _first_output_ms(summary), 20 * summary.get("median_itl_ms", 0)) / 1000
    if sign := next(filter(None, (stage.seen.compiled for stage in stages)), None):
        yield f"the engine compiled during the run: {sign}"
    elif silence >= max(1, usual):
        yield f"the engine stood still for {silence:.1f} s, as it does when it compiles"
    if cards := telemetry.get("throttled_cards"):
        yield f"card {', '.join(map(str, cards))} was throttled"
    if hosts := telemetry.get("throttled_workers"):
        yield f"a card of {', '.join(hosts)} was throttled"
    if count := telemetry.get("preemptions"):
        yield f"the engine preempted {count:,} requests, for lack of KV cache"
    if is_synthetic and (share := telemetry.get("prefix_cache_hit_rate", 0)) > REPLAYED_SHARE:
        yield f"{share:.0%} of the prompts' tokens came from the prefix cache"
    if is_synthetic and "spec_decode_acceptance_rate" in summary:
        yield "random prompts misstate the acceptance rate of real text"


def _first_output_ms(summary: Mapping[str, Any]) -> float:
    return float(summary.get("median_ttft_ms", summary.get("median_e2el_ms", 0)))
