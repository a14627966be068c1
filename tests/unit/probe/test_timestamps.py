"""Figures and decisions that follow from times, with times that are written down here."""

import asyncio
from types import SimpleNamespace

import pytest

from inferfleet.probe.llm import client, http
from inferfleet.probe.llm.client import Client, Dialect, Record
from inferfleet.probe.loadgen import warmup
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.prompts import Script
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.scenarios import Benchmark
from inferfleet.probe.loadgen.stages import summarize
from inferfleet.probe.service.endpoint import Endpoint
from inferfleet.probe.stats.summary import figures
from tests.support import timed_server
from tests.support.runs import stage_of, tally_of
from tests.support.timed_server import SHAPES, STREAM_HEAD, TEXT, TGI, chunk

NOWHERE = Endpoint("127.0.0.1", 1)
DIALECTS = {
    "/v1/completions": Dialect("timed"),
    "/v1/chat/completions": Dialect("timed", chat=True),
    TGI: Dialect("timed", api="tgi"),
}


def recording(route):
    """What each read of a reply brings, after so many seconds. It has five tokens."""
    opening, token, closing = SHAPES[route](timed_server.Script(), 0, 30, 5)
    token = chunk(token.replace(TEXT.encode(), b" word"))
    # TGI's last token comes with its closing event.
    last = token * (route != TGI) + b"".join(map(chunk, [*closing, b""]))
    return [
        (0.001, STREAM_HEAD + b"".join(map(chunk, opening))),
        *((moment, token) for moment in (0.2, 0.21, 0.22, 0.23)),
        (0.24, last),
    ]


@pytest.mark.parametrize("route", DIALECTS)
def test_the_medians_are_the_servers_own(monkeypatch, route):
    """The headers and the role chunk leave at once, and must not pass for the first token."""
    clock = SimpleNamespace(now=1000, perf_counter=lambda: clock.now)

    async def play(endpoint, payload, exchange, held):
        sent = clock.now
        for moment, piece in recording(route):
            clock.now = sent + moment
            exchange.data_received(piece)

    monkeypatch.setattr(client, "time", clock)
    monkeypatch.setattr(http, "perf_counter", clock.perf_counter)
    monkeypatch.setattr(http, "_send", play)
    asking = Client(NOWHERE, DIALECTS[route], patience=60)

    summary = figures(tally_of([asyncio.run(asking.generate("a", 5)) for _ in range(3)]), {})

    medians = {name: summary[f"median_{name}_ms"] for name in ("ttft", "tpot", "itl", "e2el")}
    assert medians == pytest.approx({"ttft": 200, "tpot": 10, "itl": 10, "e2el": 240}, abs=0.01)
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (90, 15)


class Recorded(LoadRunner):
    """Every request of a stage takes as long as `seconds` says for the stage's label."""

    def __init__(self, seconds):
        asking = Client(NOWHERE, Dialect("timed"), patience=60)
        super().__init__([asking], Load(8, 1, 1, 2), Script(8, 1), None, None)
        self.seconds = seconds

    def summarize(self, *stages):
        return summarize(stages, self.limits)

    async def measure(self, load, label, kind=None):
        took = self.seconds.get(label, 0.01)
        starts = (number // load.concurrency * took for number in range(load.requests))
        records = [Record(start, took, 200, None, [took], 8, 1, False, "") for start in starts]
        self.stages += 1
        return stage_of(records, load, self.stages)

    async def exercise(self, load, script, label, **fields):
        return await self.measure(load, label)


def test_the_warm_up_goes_on_until_latency_settles():
    runner = Recorded({"cold round": 0.5, "round 2": 0.25})

    found = asyncio.run(warmup.warm_up(runner))

    assert [one["median_ttft_ms"] for one in found["rounds"]] == [500, 250, 10, 10]
    assert found["settled"]


@pytest.mark.parametrize(("seconds", "fastest"), [(0.01, 8), (0.1, 1)])
def test_offline_chooses_the_concurrency_with_the_most_throughput(seconds, fastest):
    runner = Recorded({"concurrency 8": seconds})

    found = asyncio.run(Benchmark(runner, sweep=[8]).run())

    assert found["max_concurrency"] == fastest
