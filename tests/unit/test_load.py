"""Readiness and the load client against the scripted engine, and the figures made of records."""

import asyncio
import subprocess
import sys

import pytest

from inferfleet.errors import Failure
from inferfleet.probe.client import Client, Dialect, Record
from inferfleet.probe.endpoint import Endpoint
from inferfleet.probe.load import Load, run_load
from inferfleet.probe.ready import wait_until_generating
from inferfleet.probe.summary import summarize
from tests.support.controller import ENGINE, free_port, json_lines

FIXED = {"ignore_eos": True}


@pytest.fixture
def engine(tmp_path):
    processes = []

    def start(*flags, env=None):
        port = free_port()
        argv = [sys.executable, ENGINE, "--port", str(port), *flags]
        processes.append(subprocess.Popen(argv, cwd=tmp_path, env=env))
        return Endpoint("127.0.0.1", port)

    yield start
    for process in processes:
        process.kill()
        process.wait()


def ready(endpoint, timeout=30):
    return asyncio.run(wait_until_generating(endpoint, FIXED, {}, timeout, lambda text: None))


@pytest.mark.parametrize(
    ("flags", "dialect"),
    [
        (["--load-seconds", "0.3"], Dialect("scripted", fixed_length=FIXED)),
        (["--chat-only", "--strict"], Dialect("scripted", chat=True)),
    ],
)
def test_readiness_learns_what_the_server_accepts(engine, flags, dialect):
    assert ready(engine(*flags)) == dialect


def test_a_healthy_server_that_generates_nothing_is_not_ready(engine):
    with pytest.raises(Failure, match="reports healthy but has generated nothing"):
        ready(engine("--hang"), timeout=2)


def test_a_refused_key_is_not_waited_out(engine):
    with pytest.raises(Failure, match="HTTP 401"):
        ready(engine(env={"API_KEY": "sesame"}), timeout=3600)


def test_load_keeps_its_concurrency_and_repeats_no_prompt(engine, tmp_path):
    endpoint = engine("--first-token", "0.05")
    client = Client(endpoint, ready(endpoint), patience=30)

    records = asyncio.run(run_load(client, Load(20, 5, concurrency=3, requests=9), lambda: None))

    assert [(r.error, r.input_tokens, r.output_tokens) for r in records] == [(None, 20, 5)] * 9
    in_flight = [sum(r.start <= s.start < r.start + r.duration for r in records) for s in records]
    assert max(in_flight) == 3
    assert all(record.arrivals[0] >= 0.05 for record in records)
    assert len({request["prompt"] for request in json_lines(tmp_path / "requests.log")}) == 1 + 9


def test_a_silent_stream_becomes_a_failed_record(engine):
    endpoint = engine("--per-token", "0.3")
    client = Client(endpoint, ready(endpoint), patience=0.1)

    assert asyncio.run(client.generate("a", 2)).error == "nothing arrived for 0.1 s"


def record(start, arrivals, tokens, error=None):
    return Record(start, arrivals[-1], 200, error, arrivals, 10, tokens, False, "length")


def test_figures_follow_the_definitions_of_vllm_bench_serve():
    records = [
        record(0, [0.1, 0.2, 0.5], tokens=5),
        record(1, [0.3], tokens=1),
        record(1, [3.0], tokens=50, error="lost"),
    ]

    summary = summarize(records, Load(10, 3, 2, 3))

    assert (summary.pop("error_counts"), summary.pop("warnings")) == ({"lost": 1}, [])
    assert summary == pytest.approx(
        {
            **{"num_prompts": 3, "completed": 2, "failed": 1, "duration": 4},
            **{"total_input_tokens": 20, "total_output_tokens": 6},
            **{"request_throughput": 0.5, "output_throughput": 1.5, "total_token_throughput": 6.5},
            **{"mean_ttft_ms": 200, "median_ttft_ms": 200, "std_ttft_ms": 100, "p99_ttft_ms": 298},
            **{"mean_tpot_ms": 100, "median_tpot_ms": 100, "std_tpot_ms": 0, "p99_tpot_ms": 100},
            **{"mean_itl_ms": 200, "median_itl_ms": 200, "std_itl_ms": 100, "p99_itl_ms": 298},
            **{"mean_e2el_ms": 400, "median_e2el_ms": 400, "std_e2el_ms": 100, "p99_e2el_ms": 498},
        }
    )


def test_what_was_not_measured_is_absent_and_short_replies_are_flagged():
    summary = summarize([record(0, [0.1], tokens=1)], Load(10, 64, 1, 1))

    assert "median_tpot_ms" not in summary
    assert summary["warnings"] == ["replies averaged 1 tokens, not the 64 asked for"]
