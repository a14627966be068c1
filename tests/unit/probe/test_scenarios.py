"""The `server` scenario, on a queue whose clock is simulated."""

import asyncio
import random

import pytest

from inferfleet.probe.llm.client import Record
from inferfleet.probe.loadgen.load import Load, poisson_schedule
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.scenarios import Benchmark
from inferfleet.probe.loadgen.stages import summarize
from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.analysis.verdicts import verdict_on
from inferfleet.results.report.content import sections
from inferfleet.results.storage.reader import Measured
from tests.support.runs import stage_of


class Queue(LoadRunner):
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


class Fickle(Queue):
    """Too slow in just those stages that `slow` picks by their label."""

    def __init__(self, slow, replicas=1):
        super().__init__(0.1, 0)
        self.slow, self.clients = slow, [None] * replicas

    async def measure(self, load, label, kind=None):
        self.seconds = 3 if self.slow(label) else 0.1
        return await super().measure(load, label, kind)


def search(runner, repeats=2):
    found = asyncio.run(Benchmark(runner, "server", repeats=repeats, seconds=10).run())
    return Measured("a", found | {"replicas": len(runner.clients)})


@pytest.mark.parametrize(
    "slow", [lambda label: "repeat" in label, lambda label: "requests/s" in label]
)
def test_a_rate_that_held_once_is_not_said_never_to_have_held(slow):
    found = (host := search(Fickle(slow))).summary

    best = max(entry["request_rate"] for entry in found["search"] if entry["holds"])
    assert (found["unconfirmed_rate"], "sustained_rate" in found) == (best, False)
    assert found["warnings"][-1] == f"{best:.4g} requests/s held once, and was not confirmed"
    assert verdict_on(Fleetwide("llm", [host])).headline == "llm: no rate was confirmed on 1 host"


def test_the_rate_of_the_verdict_is_a_row_that_holds_in_its_table():
    lapses = iter([True])
    runner = Fickle(lambda label: "repeat" in label and next(lapses, False), replicas=2)
    service = Fleetwide("llm", [search(runner)])

    rate = verdict_on(service).headline.split()[1]

    rows = [row.cells for row in sections(service)[0].rows]
    repeated = [(row["requests/s offered"], row["holds"]) for row in rows if row["repeats"] == "2"]
    assert (repeated[0], [holds for _, holds in repeated]) == ((rate, "yes"), ["yes", "no"])


def test_a_host_that_holds_no_rate_is_not_counted_among_those_that_do():
    hosts = [search(Queue(0.1, 0)), search(Queue(3, 0))]

    assert verdict_on(Fleetwide("llm", hosts)).headline.endswith("limits on 1 of 2 hosts")
