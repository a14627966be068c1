"""A whole benchmark: a sweep over concurrency, the search for a rate, and repeats."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.runner import REQUESTS, LoadRunner
from inferfleet.probe.loadgen.sampler import Observations
from inferfleet.probe.loadgen.stages import Stage
from inferfleet.probe.stats.confidence import interval
from inferfleet.probe.stats.summary import holds, throughput, unjudged
from inferfleet.probe.stats.tally import Tally

# Another concurrency stands for `offline` only if it beats the workload's own by this share.
BETTER = 0.05
# The search ends when the rates that hold and fail are within this share of each other.
RESOLUTION = 0.05
MAX_TRIALS = 12
# How often it halves a rate that fails, and lowers one that fails its repeats, before it gives up.
MAX_HALVINGS, MAX_BACKOFFS = 4, 3
MIN_TRIAL_REQUESTS = 20
# A rate that is too high by 1/30 takes 30 times the limit to queue up that far.
LIMITS_PER_TRIAL, REQUESTS_PER_TRIAL = 30, 5
NO_SEARCH = (
    "no rate was searched for, as the limit on each later token cannot be judged. To search by the "
    "first token alone, give only that limit"
)
_OF_THE_WHOLE = ("scenario", "limits", "sweep", "search")
REPEATED = (
    *("output_throughput", "total_token_throughput", "request_throughput", "request_goodput"),
    *(f"{figure}_{name}_ms" for name in ("ttft", "tpot", "e2el") for figure in ("median", "p99")),
)


@dataclass
class Benchmark:
    """`found` is filled in as it goes, so that it has what there is if the engine dies."""

    runner: LoadRunner
    scenario: str = "offline"
    sweep: Sequence[int] = ()
    repeats: int = 1
    # How long each trial of a rate lasts.
    seconds: float | None = None
    found: dict[str, Any] = field(default_factory=dict)
    # The load behind the figures, once its repeats have begun.
    chosen: Load | None = field(default=None, init=False)

    async def run(self) -> dict[str, Any]:
        runner, found = self.runner, self.found
        found.update(scenario=self.scenario, limits=dict(runner.limits))
        levels = {*self.sweep, runner.load.concurrency or 1}
        if self.sweep or self.scenario == "server":
            for level in sorted(levels):
                stage = await runner.measure(self._closed(level), f"concurrency {level}")
                found.setdefault("sweep", []).append(self._entry(stage))
        if self.scenario == "server":
            await self._serve()
        else:
            await self._repeat(self._fastest())
        return found

    def cut_short(self, tally: Tally) -> dict[str, Any]:
        """What an interrupted run has found. `tally` is of the records that its repeats left."""
        found = {key: value for key, value in self.found.items() if key in _OF_THE_WHOLE}
        if self.chosen and tally.spans:
            stage = Stage(self.runner.stages, self.chosen, tally, 0, 0, 0, 0, Observations())
            found.update(self.runner.summarize(stage))
            # What the client's processes knew of themselves has gone with them.
            del found["client"]
        return found

    def _closed(self, concurrency: int) -> Load:
        """With as many requests for each stream as the workload has."""
        load = self.runner.load
        requests = math.ceil(load.requests * concurrency / (load.concurrency or concurrency))
        return replace(load, concurrency=concurrency, requests=requests, rate=None)

    def _fastest(self) -> Load:
        load = self.runner.load
        if load.rate or not self.sweep:
            return load

        def merit(entry: dict[str, Any]) -> float:
            if entry["max_concurrency"] == load.concurrency:
                return throughput(entry) * (1 + BETTER)
            return 0 if entry["failed"] else throughput(entry)

        return self._closed(max(self.found["sweep"], key=merit)["max_concurrency"])

    async def _serve(self) -> None:
        runner, found = self.runner, self.found
        full = max(found["sweep"], key=lambda entry: entry["request_throughput"])
        if not full["completed"]:
            found.update(full)
            return
        if all(unjudged(entry, runner.limits) for entry in found["sweep"]):
            await self._repeat(self._closed(full["max_concurrency"]))
            found.update(search=[], warnings=[*found["warnings"], NO_SEARCH])
            return
        limit = runner.limits.get("ttft_ms", 0) * LIMITS_PER_TRIAL
        seconds = self.seconds or max(limit, full["median_e2el_ms"] * REQUESTS_PER_TRIAL) / 1000

        def at(rate: float) -> Load:
            requests = max(MIN_TRIAL_REQUESTS, round(rate * seconds))
            return replace(runner.load, concurrency=None, requests=requests, rate=rate)

        def note(entry: dict[str, Any]) -> bool:
            found.setdefault("search", []).append({**entry, "holds": holds(entry, runner.limits)})
            return bool(holds(entry, runner.limits))

        async def try_rate(rate: float) -> bool:
            return note(self._entry(await runner.measure(at(rate), f"{rate:.3g} requests/s")))

        guess = full["request_throughput"] / len(runner.clients)
        held, failed = await highest_rate(try_rate, guess)
        # One trial can hold by luck.
        for backoff in range(MAX_BACKOFFS + 1):
            await self._repeat(at(held or failed), times=self.repeats if held else 1)
            is_held = note({**self._own_figures(), "repeated": len(found["repeats"])})
            if is_held or not held or backoff == MAX_BACKOFFS:
                break
            runner.set_aside()
            held *= 1 - 2 * RESOLUTION
        self._conclude(is_confirmed=is_held and held > 0)

    def _conclude(self, is_confirmed: bool) -> None:
        """From the rows of the search alone, so that it cannot contradict them."""
        found, replicas = self.found, len(self.runner.clients)
        rates: dict[bool | None, list[float]] = {True: [], False: [], None: []}
        for entry in found["search"]:
            rates[entry["holds"]].append(entry["request_rate"] * replicas)
        if is_confirmed:
            found["sustained_rate"] = rates[True][-1]
        elif rates[True]:
            found["unconfirmed_rate"] = rate = max(rates[True])
            found["warnings"].append(f"{rate:,.4g} requests/s held once, and was not confirmed")
        elif not rates[None]:
            found["warnings"].append("no rate that was tried holds the latency limits")
        if rates[None]:
            found["warnings"].append("at some rates, the time per output token was not measured")
        if failing := [rate for rate in rates[False] if rate > found.get("sustained_rate", 0)]:
            found["failing_rate"] = min(failing)

    async def _repeat(self, load: Load, times: int | None = None) -> None:
        stages: list[Stage] = []
        times, self.chosen = times or self.repeats, load
        while len(stages) < times and not (stages and stages[-1].tally.failed):
            label = f"repeat {len(stages) + 1} of {times}" if times > 1 else "requests"
            stages.append(await self.runner.measure(load, label, REQUESTS))
        self._adopt(stages)

    def _adopt(self, stages: Sequence[Stage]) -> None:
        """Their figures become those of the benchmark."""
        entries = [self._entry(stage) for stage in stages]
        for key in self._own_figures():
            del self.found[key]
        self.found.update(self.runner.summarize(*stages), repeats=entries)
        keys = [key for key in REPEATED if all(key in entry for entry in entries)]
        self.found["intervals"] = {
            key: interval([entry[key] for entry in entries]) for key in keys if len(entries) > 1
        }

    def _own_figures(self) -> dict[str, Any]:
        others = (*_OF_THE_WHOLE, "repeats", "intervals")
        return {key: value for key, value in self.found.items() if key not in others}

    def _entry(self, stage: Stage) -> dict[str, Any]:
        return {"stage": stage.number, **self.runner.summarize(stage)}


async def highest_rate(
    try_rate: Callable[[float], Awaitable[bool]], guess: float
) -> tuple[float, float]:
    """The highest rate that has held, or 0, and the lowest that has failed, or infinity."""
    held, failed, rate = 0.0, math.inf, guess
    for trial in range(MAX_TRIALS):
        held, failed = (rate, failed) if await try_rate(rate) else (held, rate)
        if failed <= held * (1 + RESOLUTION) or (not held and trial == MAX_HALVINGS):
            break
        rate = rate / 2 if not held else rate * 1.5 if failed == math.inf else (held + failed) / 2
    return held, failed
