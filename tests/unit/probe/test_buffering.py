"""Tokens that come in a lump, or never as chunks, give a warning and no figure."""

import asyncio
import json
from dataclasses import replace

import pytest

from inferfleet.plan.workloads.tuning import Candidate
from inferfleet.probe.llm.client import Record
from inferfleet.probe.llm.stream import Stream
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.scenarios import NO_SEARCH, Benchmark
from inferfleet.probe.loadgen.stages import summarize
from inferfleet.probe.stats.buffering import BUFFERED, HIDDEN
from inferfleet.probe.stats.summary import holds
from inferfleet.results.analysis.changes import changes
from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.analysis.tuning import Trial
from inferfleet.results.analysis.verdicts import verdict_on
from inferfleet.results.storage.reader import Measured, read_run
from tests.support import runs
from tests.support.commands import invoke
from tests.support.timed_server import event

LIMITS = {"ttft_ms": 2000, "tpot_ms": 5}


def reply(chunks, tokens=64, ends=0, **details):
    """The record of a chat whose `chunks` each have a time and a delta, or only a text."""
    stream = Stream(skims=True)
    stream.feed(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}), 0)
    for moment, said in chunks:
        delta = said if isinstance(said, dict) else {"content": said}
        stream.feed(event({"choices": [{"delta": delta}]}), moment)
    usage = {"completion_tokens": tokens, "completion_tokens_details": details or None}
    end = max(ends, chunks[-1][0])
    stream.feed(event({"choices": [{"finish_reason": "length"}], "usage": usage}), end)
    assert stream.close(200, end) is None
    record = Record(0, end, 200, None, stream.arrivals, 8, tokens, False, "length", 0, tokens)
    return replace(record, hidden_tokens=stream.hidden_tokens)


def paced(said, count, first=0.05, gap=0.01):
    return [(first + n * gap, said) for n in range(count)]


def summary_of(records, limits=LIMITS):
    load = Load(8, records[0].output_tokens, 1, len(records))
    return summarize([runs.stage_of(records, load)], limits)


STEADY, LUMP = paced(" word", 64), paced(" word", 64, first=0.68, gap=0)
CALL = {"tool_calls": [{"function": {"arguments": "1, 2"}}]}
DISTORTED = {
    "a proxy sends all at the end": (BUFFERED, LUMP),
    "and one chunk after another": (BUFFERED, paced(" word", 64, 0.68, 0.0002)),
    "or all in one chunk": (BUFFERED, [(0.68, " word" * 64)]),
    "a buffer holds a third": (BUFFERED, [(0.27 + n // 22 * 0.22, " word") for n in range(64)]),
    "thoughts come as blank events": (HIDDEN, paced({}, 48) + paced("思考", 16, 0.53)),
    "or as nothing at all": (HIDDEN, paced(" word", 16, 0.53)),
    "or as a count": (HIDDEN, paced("思考", 32, 0.37), 64, 0, {"reasoning_tokens": 32}),
    "tokens follow the last text": (HIDDEN, paced(" word", 8), 64, 0.68),
}
SOUND = {
    "one by one": (STEADY,),
    "after a long queue": (paced(" word", 64, first=30, gap=0.002),),
    "speculation, four a chunk": (paced(" word" * 4, 16, first=2),),
    "speculation on digits": (paced("1234", 16, first=2),),
    "speculation on one sign": (paced("!" * 16, 4, first=2),),
    "speculation on a tool's call": (paced(CALL, 16, first=2),),
    "speculation on special tokens": (paced("", 16, first=2),),
    "speculation in chunks of their own": ([(2 + n // 6 * 0.02, " word") for n in range(64)],),
    "chunks merged under load": ([(2, " word"), (2.3, " word" * 40), (2.6, " word" * 23)],),
    "a pause for the prompts of others": (paced(" a", 32, 2, 0.002) + paced(" a", 32, 9, 0.002),),
    "a tiny model": (paced(" word", 64, first=0.003, gap=0.00005),),
    "a tiny model after a queue": (paced(" word", 32, first=0.06, gap=0.0002),),
    "characters of three tokens": (paced("鬱", 21, first=2), 63),
    "and blank events for their parts": (
        [(2 + n / 100, "鬱" if n % 3 == 2 else {}) for n in range(63)],
        63,
    ),
    "thoughts that are streamed": (
        paced({"reasoning": " hmm" * 4}, 16, first=2),
        *(64, 0, {"reasoning_tokens": 64}),
    ),
    "a few marks between thought and answer": (paced(" word", 58, first=2),),
    "a very short reply at once": ([(0.5, " one two three")], 3),
}


def made(chunks, tokens=64, ends=0, details=None):
    return [reply(chunks, tokens, ends, **details or {})] * 4


@pytest.mark.parametrize("name", DISTORTED)
def test_what_hides_the_time_per_token_gives_a_warning_and_no_figure(name):
    cause, *how = DISTORTED[name]

    summary = summary_of(made(*how))

    assert [text.partition(". So")[0] for text in summary["warnings"]] == [cause]
    assert [key for key in summary if "tpot" in key or "goodput" in key] == []
    assert ("median_itl_ms" in summary) == (cause == HIDDEN)
    assert holds(summary, LIMITS) is None
    assert holds(summary, LIMITS | {"ttft_ms": 1}) is False


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_engine_is_not_doubted(name):
    summary = summary_of(made(*SOUND[name]))

    assert ("unmeasured" in summary, "request_goodput" in summary) == (False, True)
    assert summary.get("median_tpot_ms") != 0


@pytest.mark.parametrize(("lumps", "is_measured"), [(4, True), (5, False)])
def test_one_stall_of_the_client_spoils_no_load(lumps, is_measured):
    summary = summary_of([reply(LUMP)] * lumps + [reply(STEADY)] * (16 - lumps))

    assert ("p99_tpot_ms" in summary) == is_measured


def test_goodput_stands_where_only_the_first_token_has_a_limit():
    summary = summary_of(made(LUMP), {"ttft_ms": 2000})

    assert summary["request_goodput"] == summary["request_throughput"]
    assert holds(summary, {"ttft_ms": 2000}) is True


@pytest.fixture
def results(tmp_path, monkeypatch):
    """A sound run of two hosts, and one in which the second's replies were buffered."""
    sound, made_up = runs.write_results(tmp_path / "sound", {"a": 1, "b": 1}), runs.requests_of

    def buffered(load, slowness, *rest):
        records = made_up(load, 1, *rest)
        lumps = [replace(one, arrivals=one.arrivals[-1:] * len(one.arrivals)) for one in records]
        return lumps if slowness > 1.5 else records

    monkeypatch.setattr(runs, "requests_of", buffered)
    return sound, runs.write_results(tmp_path / "mixed", {"a": 1, "b": 2})


def test_the_report_pools_no_time_per_token_if_one_host_has_none(results):
    service = Fleetwide("llm", read_run(results[1]).services["llm"])

    report = invoke("report", results[1], "--format", "md").output

    assert [key for key in service.summary if "tpot" in key or "goodput" in key] == []
    assert "Each later token: not measured, so the limit of 200 ms has no verdict." in report
    assert f"b: {BUFFERED}" in report
    assert ("Goodput" in report, "| Each later token" in report) == (False, False)


def test_compare_does_not_call_a_lump_faster(results):
    figures = invoke("compare", *results, "--json").json["services"][0]["figures"]

    rows = [(row["after"], row["verdict"]) for row in figures if "tpot" in row["key"]]
    assert rows == [(None, "not judged")] * 2
    assert invoke("compare", *reversed(results)).output.endswith("in what was measured.\n")


def test_an_earlier_result_keeps_the_figures_that_it_has(results):
    """Its records are of lumps, and its summary was made before those were told apart."""
    path = results[1] / "b/llm/summary.json"
    path.write_text((results[0] / "b/llm/summary.json").read_text())

    service = Fleetwide("llm", read_run(results[1]).services["llm"])

    assert "unmeasured" not in json.loads(path.read_text())
    assert "within the limit of 200 ms" in verdict_on(service).details[2]


def test_a_trial_says_what_was_not_measured():
    outcome = Trial(Candidate(), "a", summary_of(made(LUMP))).outcome

    assert outcome.endswith("tokens/s (its time per output token was not measured)")


class Buffering(LoadRunner):
    """Its replies come in lumps in a closed loop if `limit` is 0, and else above that rate."""

    def __init__(self, limit):
        super().__init__([None], Load(8, 64, 4, 4), None, None, None)
        self.limit = limit

    def summarize(self, *stages):
        return summarize(stages, self.limits)

    async def measure(self, load, label, kind=None):
        self.stages += 1
        return runs.stage_of(made(LUMP if (load.rate or 0) >= self.limit else STEADY), load)


def test_no_rate_is_searched_for_by_a_limit_that_cannot_be_judged():
    found = asyncio.run(Benchmark(Buffering(0), "server").run())

    after = Measured("a", found)
    before = Measured("a", found | {"sustained_rate": 5, "failing_rate": 5.2})
    assert not {"sustained_rate", "failing_rate"} & set(found)
    assert found["warnings"][-1] == NO_SEARCH
    assert verdict_on(Fleetwide("llm", [after])).headline == "llm: no rate was confirmed on 1 host"
    rate = changes([before], [after])[0]
    assert (rate.after, rate.verdict) == (None, "not judged")


def test_a_rate_that_could_not_be_judged_neither_holds_nor_fails():
    found = asyncio.run(Benchmark(Buffering(8), "server").run())

    assert 7.5 < found["sustained_rate"] < 8
    assert "failing_rate" not in found
    assert {entry["holds"] for entry in found["search"]} == {True, None}
