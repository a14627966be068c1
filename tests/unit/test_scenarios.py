"""The `server` scenario, on a queue whose clock is simulated."""

import asyncio
import random

import pytest

from inferfleet.probe.client import Record
from inferfleet.probe.load import Load, poisson_schedule
from inferfleet.probe.measuring import Rig
from inferfleet.probe.scenarios import Benchmark
from inferfleet.probe.stages import summarize
from tests.support.runs import stage_of


class Queue(Rig):
    """Serves one request at a time, in `seconds`."""

    def __init__(self, seconds, seed):
        super().__init__([None], Load(8, 2, 4, 16), None, None, None)
        self.seconds, self.chance = seconds, random.Random(seed)

    def summarize(self, *stages):
        return summarize(stages, self.limits)

    async def measure(self, load, label, kind=None):
        due = poisson_schedule(load.requests, load.rate or 1e9, self.chance)
        free, records = 0, []
        for start in due:
            free = max(free, start) + self.seconds
            arrivals = [free - start - 0.01, free - start]
            records.append(Record(start, free - start, 200, None, arrivals, 8, 2, False, "", 0, 2))
        self.stages += 1
        return stage_of(records, load, self.stages)


@pytest.mark.parametrize("seed", range(5))
def test_the_rate_that_is_found_holds_the_limits_and_is_near_what_the_server_can_do(seed):
    found = asyncio.run(Benchmark(Queue(0.1, seed), "server", repeats=3).run())

    assert found["limits"] == {"ttft_ms": 2000, "tpot_ms": 200}
    assert 8 < found["sustained_rate"] <= 10.1
    assert found["sustained_rate"] < found["failing_rate"]
    assert found["p99_ttft_ms"] <= 2000
    assert [entry["request_rate"] for entry in found["repeats"]] == [found["sustained_rate"]] * 3


def test_a_server_that_is_too_slow_for_one_request_holds_no_rate():
    found = asyncio.run(Benchmark(Queue(3, 0), "server").run())

    assert "sustained_rate" not in found
    assert found["warnings"][-1] == "no rate that was tried holds the latency limits"
