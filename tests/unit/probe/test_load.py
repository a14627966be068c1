"""`inferfleet load` against a server of known timing, and the usual mistakes of such clients."""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
from itertools import pairwise

import pytest

from inferfleet.probe.loadgen import scenarios, workers
from tests.support import timed_server
from tests.support.certificates import write_certificate
from tests.support.commands import invoke
from tests.support.controller import free_port, json_lines, steady_warnings
from tests.support.lab import wait_until


@pytest.fixture(scope="module")
def server():
    with timed_server.running() as started:
        yield started


class Loads:
    def __init__(self, server, folder):
        self.server, self.folder, self.runs = server, folder, 0

    def invoke(self, options, url=None, **script):
        self.runs += 1
        self.out = self.folder / str(self.runs)
        request = ["--request", json.dumps({"script": script})] * bool(script)
        return invoke("load", url or self.server.url, *request, "--out", self.out, *options.split())

    def __call__(self, options, status=0, **script):
        """Returns the summary. `seen` is then what the server has seen."""
        self.server.seen()
        result = self.invoke(f"--json --output-tokens 5 {options}", **script)
        assert result.status == status, result.output
        self.seen = self.server.seen()
        return result.json

    def records(self, kind="requests"):
        return json_lines(self.out / f"127.0.0.1/load/replica-0/{kind}.jsonl")


@pytest.fixture
def load(server, tmp_path, monkeypatch):
    for name in ("API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return Loads(server, tmp_path)


@pytest.mark.parametrize("api", ["completions", "chat", "tgi"])
def test_the_counts_are_the_servers_own_and_no_time_is_shorter_than_its(load, api):
    """test_timestamps.py has the exact times."""
    options = f"--api {api} --input-tokens 30 --concurrency 1 --requests 3"

    summary = load(options, first=0.03, gap=0.005)

    counts = [summary[key] for key in ("completed", "total_input_tokens", "total_output_tokens")]
    assert counts == [3, 90, 15]
    assert summary["median_ttft_ms"] >= 30
    assert summary["median_e2el_ms"] >= 50


def test_embeddings_have_no_output_figures(load):
    summary = load("--api embeddings --input-tokens 30 --requests 6", first=0.02)

    assert (summary["completed"], summary["total_input_tokens"]) == (6, 180)
    assert summary["median_e2el_ms"] >= 20
    assert not [key for key in summary if "output" in key or "ttft" in key or "tpot" in key]


def test_reasoning_is_output(load):
    load("--api chat --requests 2", reasons=True)

    assert [len(record["arrivals"]) for record in load.records()] == [5, 5]


def test_a_chunk_is_not_a_token(load):
    summary = load("--output-tokens 9 --requests 2", tokens_per_chunk=4, gap=0.005)

    assert summary["total_output_tokens"] == 18
    assert summary["mean_itl_ms"] == pytest.approx(4 * summary["mean_tpot_ms"], abs=0.01)


def test_without_usage_the_counts_are_called_estimates(load):
    summary = load("--requests 2", has_usage=False)

    (warning,) = steady_warnings(summary)
    assert warning == "the server reports no usage, so chunks were counted as tokens"
    assert "total_input_tokens" not in summary


def test_prompts_leave_room_for_the_template_and_wrong_lengths_are_told(load):
    summary = load("--api chat --input-tokens 50 --requests 2", template_tokens=20, longest_reply=3)

    assert summary["total_input_tokens"] == 100
    assert steady_warnings(summary) == ["replies averaged 3 tokens, not the 5 asked for"]


def test_an_error_inside_a_200_is_a_failure_with_a_record_and_no_tokens(load):
    summary = load("--concurrency 1 --requests 9", status=1, fails_every=3)

    assert (summary["completed"], summary["failed"], summary["total_output_tokens"]) == (6, 3, 30)
    assert summary["error_counts"] == {"the cache is full": 3}
    assert [record["status"] for record in load.records() if record["error"]] == [200] * 3
    assert summary["telemetry"] == {"preemptions": 3}


@pytest.mark.parametrize("own_prompts", [False, True])
def test_no_prompt_begins_like_another_across_levels_repeats_and_runs(load, tmp_path, own_prompts):
    (tmp_path / "one.txt").write_text("the same question")
    source = f"--prompts {tmp_path}/one.txt" if own_prompts else ""
    starts = []
    for _ in range(2):
        load(f"--warm-up --sweep 1 --concurrency 2 --requests 4 --repeats 2 {source}")
        starts += [tuple(request["text"].split()[:4]) for request in load.seen["requests"]]

    # A warm-up's last request and its first are as short as each other, and still differ.
    measured = 2 * 2 * 2 * 4
    assert len(set(starts)) == len(starts) > measured


@pytest.mark.parametrize("lacks", ["", "/v1/chat/completions"])
def test_a_history_goes_whole_to_the_chat_route_or_as_one_text(load, tmp_path, lacks):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    history = [{"role": role, "content": text} for role, text in turns]
    (tmp_path / "p.jsonl").write_text(json.dumps({"messages": history, "output_length": 3}))

    summary = load(f"--prompts {tmp_path}/p.jsonl --requests 2", lacks=lacks)

    asked = load.seen["requests"][-1]
    assert summary["total_output_tokens"] == 6
    assert ["joined" in text for text in steady_warnings(summary)] == [True] * bool(lacks)
    if lacks:
        assert asked["prompt"].endswith("\nBe brief.\n\nHi\n\nYes?\n\nWhy?")
    else:
        assert asked["messages"][0]["content"].endswith("\nBe brief.")
        assert asked["messages"][1:] == history[1:]


def test_replies_that_come_in_one_piece_get_no_verdict(load):
    options = "--output-tokens 32 --requests 4 --tpot-ms 5"

    result = load.invoke(options, first=0.2, tokens_per_chunk=32)

    assert result.status == 0
    assert "Each later token: not measured, so the limit of 5.00 ms has no verdict" in result.output
    assert ("within the limit" in result.output, "Goodput" in result.output) == (False, False)


@pytest.mark.parametrize(
    ("number", "options", "kind"),
    [
        (signal.SIGTERM, "", "requests"),
        (signal.SIGHUP, "--processes 2", "requests"),
        (signal.SIGINT, "--scenario server", "trials"),
    ],
)
def test_a_load_that_a_signal_ends_leaves_a_run_to_report_on(tmp_path, number, options, kind):
    records = tmp_path / f"127.0.0.1/load/replica-0/{kind}.jsonl"
    # The tests themselves may run under nohup, or in the background.
    program = f"import signal; signal.signal({number}, signal.SIG_DFL)"
    program += "; from inferfleet.cli import main; main()"
    with timed_server.running(first=0.01) as server:
        argv = [sys.executable, "-c", program, "load", server.url, "--out", tmp_path]
        argv += ["--requests", "100000", *options.split()]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, start_new_session=True) as process:
            try:
                wait_until(lambda: records.exists() and records.stat().st_size)
                os.killpg(process.pid, number)
                assert process.wait(60) == 128 + number
            finally:
                process.kill()

    assert "The run was interrupted" in invoke("report", tmp_path, "--format", "md").output
    summary = json.loads((tmp_path / "127.0.0.1/load/summary.json").read_text())
    assert summary.get("completed") == (len(json_lines(records)) if kind == "requests" else None)


def test_no_pool_descriptor_limit_or_proxy_holds_requests_back(load, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        summary = load("--concurrency 300 --requests 300 --timeout 20", gather=300)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert (summary["completed"], load.seen["peak"]) == (300, 300)


def test_a_closed_loop_keeps_its_concurrency_across_processes(load):
    summary = load("--concurrency 5 --requests 12 --processes 2", gather=5, first=0.02)

    assert (summary["client"]["processes"], load.seen["peak"], len(load.records())) == (2, 5, 12)


def test_a_client_that_is_full_takes_another_process_and_starts_afresh(load, monkeypatch):
    monkeypatch.setattr("inferfleet.probe.loadgen.runner._cores", lambda: 2)
    monkeypatch.setattr(workers, "_is_full", lambda recent: True)

    summary = load("--requests 12", first=0.06)

    assert (summary["client"]["processes"], summary["completed"]) == (2, 12)
    assert len(load.records()) == 12 < len(load.seen["requests"]) - 1


@pytest.mark.parametrize("cap", ["", "--concurrency 1"])
def test_an_open_loop_shows_the_queue_that_a_closed_one_hides(load, cap):
    """Twenty requests are due within 0.1 s, at a server that needs 0.4 s for them."""
    summary = load(f"--rate 200 --requests 20 {cap}", slots=1, first=0.02)

    starts = sorted(record["start"] for record in load.records())
    assert starts[-1] - starts[0] <= 0.1
    assert summary["p99_ttft_ms"] > 280
    assert statistics.stdev(b - a for a, b in pairwise(starts)) > 0.001
    if cap:
        assert summary["client"]["p99_send_lag_ms"] > 260
        assert "for one of the 1 places in flight" in steady_warnings(summary)[0]


def test_every_request_says_how_to_sample_and_asks_for_usage(load):
    load("--requests 2")

    asked = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    assert [{key: one[key] for key in asked} for one in load.seen["requests"]] == [asked] * 3


def test_the_warm_up_takes_the_first_slow_requests_and_is_not_in_the_figures(load):
    # The first is the try-out, and the third and fourth are the round of every shape.
    delays = [0, 0.2, 0, 0, 0.1]
    summary = load("--warm-up --concurrency 1 --requests 3", delays=delays)

    rounds = [one["median_ttft_ms"] for one in summary["warm_up"]["rounds"]]
    assert (rounds[0] >= 200, rounds[1] >= 100) == (True, True)
    assert summary["warm_up"]["settled"]
    assert (summary["num_prompts"], len(load.records())) == (3, 3)
    assert [one["temperature"] for one in load.seen["requests"][1:5]] == [0, 0.7, 0.7, 0]


def test_offline_repeats_the_fastest_concurrency(load, monkeypatch):
    # So that the machine's other work does not decide which is the fastest.
    monkeypatch.setattr(scenarios, "throughput", lambda entry: entry["max_concurrency"])

    summary = load("--concurrency 1 --requests 2 --sweep 8 --repeats 3", first=0.005)

    assert [entry["max_concurrency"] for entry in summary["sweep"]] == [1, 8]
    assert (summary["max_concurrency"], summary["completed"]) == (8, 3 * 16)
    low, high = summary["intervals"]["output_throughput"]
    assert low < statistics.fmean(one["output_throughput"] for one in summary["repeats"]) < high
    assert (len(load.records()), len(load.records("trials"))) == (48, 18)


def test_tls_is_verified_and_the_key_is_in_no_output(load, tmp_path, monkeypatch):
    write_certificate(tmp_path, "front")
    monkeypatch.setenv("API_KEY", "wrong-key")
    with timed_server.running(tmp_path / "front", key="right-key") as secure:
        assert "self-signed certificate" in load.invoke("", secure.url).output
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "front.crt"))
        refusal = load.invoke("--model m", secure.url).output
        monkeypatch.setenv("API_KEY", "right-key\n")
        assert load.invoke("--requests 2", f"{secure.url}/v1/chat/completions/").status == 0

    assert "HTTP 401: wrong: Bearer ***" in refusal
    assert not [
        path
        for path in load.out.rglob("*.*")
        if path.is_file() and b"right-key" in path.read_bytes()
    ]


@pytest.mark.parametrize(
    ("habit", "path", "options", "api", "model"),
    [
        ({"base": "/v3"}, "/v3/chat/completions", "", "chat", "timed"),
        ({"base": "/v3"}, "/v3", '--request {"model":"poet"}', "completions", "poet"),
        ({"lacks": "/v1/completions"}, "", "", "chat", "timed"),
        ({"refuses": "stream_options"}, "/v1", "", "completions", "timed"),
        ({}, "/v1/rerank", "", "rerank", "timed"),
    ],
)
def test_a_servers_habits_are_found_out_or_read_off_the_url(load, habit, path, options, api, model):
    with timed_server.running(**habit) as server:
        summary = load.invoke(f"--json --requests 2 {options}", server.url + path).json
        asked = {request["model"] for request in server.seen()["requests"]}

    assert (summary["api"], summary["completed"], summary["failed"]) == (api, 2, 0)
    assert (summary["model_id"], asked) == (model, {model})


@pytest.mark.parametrize(
    ("options", "route", "complaint"),
    [
        ("--rate nan", "", "not a number"),
        ("--rate 1 --sweep 2", "", "--rate sets the load"),
        ("--request [1]", "", "write a JSON object"),
        ('--request {"stream":false}', "", "inferfleet sets stream itself"),
        ('--model a --request {"model":"b"}', "", "name different models"),
        ("--output-tokens 0", "", "is for embeddings"),
        ("--prompts nowhere.jsonl", "", "cannot read nowhere.jsonl"),
        ("--key-env sk-12345", "", "Give its name, and not the key"),
        ("--model m", "/elsewhere", "HTTP 404: Not Found. Check --model"),
        ("", "/?key=1", "no query in it"),
    ],
)
def test_bad_input_is_refused_with_nothing_written(load, options, route, complaint):
    result = load.invoke(options, load.server.url + route)

    assert (result.status != 0, load.out.exists()) == (True, False)
    assert complaint in result.output
