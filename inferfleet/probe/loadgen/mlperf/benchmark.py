"""A benchmark whose figures come from a test of LoadGen's, with one LoadGen for each replica."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.mlperf.lane import LoadGenLane
from inferfleet.probe.loadgen.mlperf.logs import TOO_SHORT, read_log, verdict
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.scenarios import NO_SEARCH, Benchmark
from inferfleet.probe.service.evidence import LOADGEN

# MLPerf's own runs last ten times as long.
USUAL_SECONDS = 60
# With fewer, LoadGen's early-stopping test fails a p99 though no request is over its limit.
LEAST_SERVER_REQUESTS = 459
# Offline must not end early. Each try has this much more work than the last rate would finish.
HEADROOMS = (1.1, 1.5, 2)
_NO_LIMIT_MS = 1e9


@dataclass
class LoadGenBenchmark(Benchmark):
    """The sweep and the search for a rate are ours. LoadGen takes the place of their repeats."""

    # The folder that has LoadGen, where this Python does not.
    library: str | None = None

    @classmethod
    def of(cls, runner: LoadRunner, loadgen: str, **options: Any) -> LoadGenBenchmark:
        """`loadgen` is its scenario. As with any load, a rate that is given is not searched for."""
        return cls(runner, "offline" if runner.load.rate else loadgen, **options)

    async def _repeat(self, load: Load, times: int | None = None) -> None:
        if load.rate:
            await self._server(load, load.rate)
        elif self.scenario == "server":
            raise Failure(f"LoadGen did not run: {NO_SEARCH}.")
        else:
            await self._offline(load)

    async def _server(self, load: Load, rate: float) -> None:
        limits = self.runner.limits
        requests = max(load.requests, LEAST_SERVER_REQUESTS, math.ceil(rate * self._seconds))
        settings = {
            f"{name}_latency": round(1e6 * min(limits.get(f"{name}_ms", math.inf), _NO_LIMIT_MS))
            for name in ("ttft", "tpot")
        }
        load = replace(load, requests=requests)
        await self._test("server", load, {**settings, "server_target_qps": rate}, limits)

    async def _offline(self, load: Load) -> None:
        """LoadGen fixes the work in advance, from the rate that it is told to expect."""
        runner = self.runner
        figures = runner.summarize(await runner.measure(load, "estimating the rate"))
        for attempt, headroom in enumerate(HEADROOMS):
            if attempt:
                runner.set_aside()
            rate = headroom * figures["request_throughput"] / len(runner.clients)
            requests = max(load.requests, math.ceil(rate * self._seconds))
            settings = {"offline_expected_qps": requests / self._seconds}
            await self._test("offline", replace(load, requests=requests), settings, limits={})
            figures = self.found
            if figures["failed"] or TOO_SHORT not in figures["loadgen"]["reasons"]:
                break

    async def _test(
        self, scenario: str, load: Load, settings: Mapping[str, float], limits: Mapping[str, float]
    ) -> None:
        """`limits` are those that the scenario judges."""
        runner, self.chosen = self.runner, load
        assert runner.path_of, "LoadGen gives its verdict in its logs"
        least = {"min_query_count": load.requests, "min_duration_ms": round(1000 * self._seconds)}
        lanes = [
            LoadGenLane(
                replica,
                client,
                runner.script.anew(),
                scenario,
                load.concurrency,
                # Or every replica's requests would arrive at the same moments.
                {**settings, **least, "schedule_rng_seed": replica},
                runner.path_of(LOADGEN, replica).with_suffix(""),
                self.library,
            )
            for replica, client in enumerate(runner.clients)
        ]
        stage = await runner.follow(load, lanes, f"LoadGen's {scenario} scenario")
        self._adopt([stage])
        found = verdict([read_log(lane.logs) for lane in lanes], self.found, limits)
        self.found["loadgen"] = {"scenario": scenario, "seconds": self._seconds, **found}

    @property
    def _seconds(self) -> float:
        return self.seconds or USUAL_SECONDS
