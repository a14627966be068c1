"""Warms a server up: with every shape of a workload, and then until its latency has settled."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from inferfleet.probe.loadgen.prompts import fitted
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.stages import Stage
from inferfleet.probe.stats.summary import figures
from inferfleet.probe.stats.tally import Tally

MAX_ROUNDS = 10
# A round has settled unless it is faster than the last by both of these.
SETTLED_SHARE, SETTLED_MS = 0.1, 50
_SHOWN = ("median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "p99_e2el_ms")


async def warm_up(runner: LoadRunner) -> dict[str, Any]:
    """Also fits the runner's prompts to the workload's length. Stops at a round with failures."""
    width = runner.load.concurrency or 1
    one_round = replace(runner.load, concurrency=width, requests=width, rate=None)
    rounds = [await runner.exercise(one_round, runner.script, "cold round")]
    shapes: list[Stage] = []
    if not rounds[0].tally.failed:
        wanted, counted = runner.load.input_tokens, rounds[0].tally.mean_input
        runner.script = await fitted(runner.script, runner.clients[0], wanted, counted)
        # Its replies end one by one, so the batch has every size, and the last request joins one
        # that is under way. It samples, as engines compile their sampler on first use.
        ramp, stepped = replace(one_round, requests=width + 1), replace(runner.script, steps=width)
        shapes.append(await runner.exercise(ramp, stepped, "every shape", temperature=0.7))
    while not any(stage.tally.failed for stage in rounds + shapes):
        if _has_settled(rounds) or len(rounds) == MAX_ROUNDS:
            break
        rounds.append(await runner.exercise(one_round, runner.script, f"round {len(rounds) + 1}"))
    pooled = Tally.of(stage.tally for stage in rounds + shapes)
    summaries = map(runner.summarize, rounds)
    return {
        **figures(pooled, runner.limits, embeds=not runner.load.output_tokens),
        "rounds": [{key: one[key] for key in _SHOWN if key in one} for one in summaries],
        "settled": not pooled.failed and _has_settled(rounds),
        "prompt_words": runner.script.words,
    }


def _has_settled(rounds: list[Stage]) -> bool:
    if len(rounds) < 2:
        return False
    before, now = rounds[-2].tally, rounds[-1].tally
    pairs = ((before.spread(name).mean_ms, now.spread(name).mean_ms) for name in ("ttft", "e2el"))
    return all(was - became <= max(SETTLED_SHARE * was, SETTLED_MS) for was, became in pairs)
