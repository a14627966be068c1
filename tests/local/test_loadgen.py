"""MLPerf's real LoadGen on the scripted engine: under `load`, and under `bench` on this machine."""

import asyncio
import json
import signal
import time

import pytest

from inferfleet.cli.load.target import find_server
from inferfleet.probe.llm import client, http
from inferfleet.probe.loadgen import scenarios
from inferfleet.probe.loadgen.mlperf.first_token import announce_first_tokens, on_first_token
from tests.support.commands import invoke
from tests.support.controller import BIN, json_lines
from tests.support.scripted import scripted

LOGS = "127.0.0.1/load/replica-0/loadgen"
# No busy machine comes near these.
LOOSE = ("--ttft-ms", 600_000, "--tpot-ms", 600_000)
SERVER = ("--loadgen", "server", "--rate", 400, "--seconds", 0.2)
OFFLINE = ("--loadgen", "offline", "--seconds", 0.2)


@pytest.fixture(scope="module")
def url():
    with scripted("--first-token", 0.01, "--per-token", 0.002) as url:
        yield url


def load(url, folder, *options):
    return invoke("load", url, "--output-tokens", 4, "--json", "--out", folder, *options)


def logged(folder):
    lines = (folder / "mlperf_log_detail.txt").read_text().splitlines()
    entries = (json.loads(line.removeprefix(":::MLLOG")) for line in lines)
    return {entry["key"]: entry["value"] for entry in entries}


def test_server_is_valid_whatever_an_audit_config_says(url, tmp_path, monkeypatch):
    (tmp_path / "audit.config").write_text("*.*.min_query_count = 500\n*.*.ttft_latency = 1\n")
    monkeypatch.chdir(tmp_path)

    done = load(url, run := tmp_path / "run", *SERVER, *LOOSE, "--cost-per-hour", 2)

    test, log = done.json["loadgen"], logged(run / LOGS)
    assert (done.status, test["result"], test["valid"], test["reasons"]) == (0, "VALID", True, [])
    assert (log["effective_min_query_count"], log["effective_target_qps"]) == (459, 400)
    records = json_lines(run / LOGS / "../requests.jsonl")
    assert len(records) == done.json["completed"] == log["result_query_count"]
    assert "Server scenario: VALID. This is not an MLPerf result." in done.stderr
    assert "for a million output tokens within the limits, at 2.00 an hour" in done.stderr
    assert "| LoadGen | VALID |" in (run / "report.md").read_text()
    assert invoke("compare", run, run).status == 0


def test_offline_is_valid_and_counts_the_same_tokens_as_we_do(url, tmp_path):
    done = load(url, tmp_path, *OFFLINE)

    test, count = done.json["loadgen"], logged(tmp_path / LOGS)["generated_samples_per_query"]
    assert (done.status, test["scenario"], test["valid"]) == (0, "offline", True)
    assert (done.json["completed"], done.json["max_concurrency"]) == (count, 4)
    assert test["output_throughput"] / test["request_throughput"] == pytest.approx(4, rel=1e-3)
    assert "Result is : VALID" in (tmp_path / LOGS / "mlperf_log_summary.txt").read_text()


def test_server_without_a_rate_tests_a_rate_that_our_search_has_found(url, tmp_path, monkeypatch):
    async def search(try_rate, guess):
        assert await try_rate(400)
        return 400, 800

    # The real search would end only where this machine is overloaded.
    monkeypatch.setattr(scenarios, "highest_rate", search)

    done = load(url, tmp_path, "--loadgen", "server", "--seconds", 0.2, *LOOSE)

    assert (done.status, done.json["sustained_rate"]) == (0, 400)
    assert [("loadgen" in one, one["holds"]) for one in done.json["search"]] == [
        (False, True),
        (True, True),
    ]
    assert logged(tmp_path / LOGS)["effective_target_qps"] == 400


def test_a_limit_below_the_engines_own_wait_is_invalid(url, tmp_path):
    done = load(url, tmp_path, *SERVER, "--limits", "llama3.1-405b", "--ttft-ms", 5)

    told = (tmp_path / LOGS / "mlperf_log_summary.txt").read_text()
    assert (done.status, done.json["failed"], done.json["loadgen"]["result"]) == (1, 0, "INVALID")
    assert done.json["limits"] == {"ttft_ms": 5, "tpot_ms": 175}
    assert "ttft_latency (ns): 5000000\ntpot_latency (ns): 175000000\n" in told
    assert "LoadGen says INVALID: a p99 latency is over its limit" in done.stderr
    assert 'class="verdict faulty"' in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (("--ends-after", 0), "459 of 459 replies were empty or failed"),
        (("--fail-from-request", 1), "459 of 459 replies were empty or failed"),
        (("--ends-after", 1), "it logged 459 errors, such as"),
    ],
)
def test_what_loadgen_takes_for_quick_replies_is_not_valid(fault, reason, tmp_path):
    with scripted(*fault) as url:
        done = load(url, tmp_path, *SERVER, *LOOSE)

    test = done.json["loadgen"]
    assert (done.status, test["result"], test["valid"]) == (1, "VALID", False)
    assert f"LoadGen says VALID, but the run is not: {reason}" in done.stderr


def test_empty_replies_are_not_valid_offline_either(tmp_path):
    with scripted("--ends-after", 0, "--first-token", 0.01) as url:
        done = load(url, tmp_path, *OFFLINE)

    assert (done.status, done.json["completed"], done.json["loadgen"]["valid"]) == (1, 0, False)


def test_the_first_token_is_told_of_while_the_reply_goes_on(monkeypatch):
    # Set to what they are, so that they are put back.
    monkeypatch.setattr(client, "Stream", client.Stream)
    monkeypatch.setattr(http, "_BACKLOG", http._BACKLOG)
    announce_first_tokens()

    async def is_told_first(endpoint):
        on_first_token.set((told := asyncio.Event()).set)
        asking = client.Client(endpoint, client.Dialect("scripted"), 600).generate("Hello", 2)
        reply = asyncio.create_task(asking)
        async with asyncio.timeout(60):
            await told.wait()
        return not reply.done()

    with scripted("--per-token", 600) as url:
        assert asyncio.run(is_told_first(find_server(url, None)[0]))


def test_ctrl_c_ends_loadgen_and_reports_the_finished_requests(url, local):
    options = "--loadgen server --rate 50 --seconds 600 --output-tokens 4 --json --out run"
    process = local.start([BIN / "inferfleet", "load", url, *options.split()])
    records = local.folder / "run/127.0.0.1/load/replica-0/requests.jsonl"
    while process.poll() is None and not (records.exists() and records.stat().st_size):
        time.sleep(0.05)

    process.send_signal(signal.SIGINT)

    summary = local.finish(process, status=130).json
    assert (summary["outcome"], "loadgen" in summary) == ("interrupted", False)
    assert summary["completed"] > 0
    assert not local.processes()


def test_bench_runs_a_loadgen_for_each_replica_and_brings_the_logs_home(local):
    local.group["cost_per_hour"] = 3
    workload = local.service()["workload"] | {"limits": {"ttft_ms": 600_000}}
    settings = {"replicas": 2, "workload": workload, "rollout": {"wave": "50%"}}
    settings["args"] = {"first-token": 0.01}
    local.write(**settings, bench={"loadgen": "server", "rate": 200, "seconds": 0.2})
    local.serve()

    benched = local.pyinfra("bench", "-y")

    summary = local.summary("@local")
    logs = [logged(local.results("@local") / f"replica-{n}/loadgen") for n in (0, 1)]
    assert [log["result_validity"] for log in logs] == ["VALID", "VALID"]
    assert summary["completed"] == sum(log["result_query_count"] for log in logs)
    assert "Server scenario: VALID" in benched.output
    assert "at 3.00 an hour" in benched.output
    (delivered,) = local.root.glob("tools/loadgen-*/mlperf_loadgen.*")
    assert delivered.suffix == ".so"
    sized = invoke("size", local.runs()[-1], "--rate", 0.001, "--json").json
    assert sized["rollout"] == {"canary": "1", "wave": "50%"}
    assert sized["needs"]["spare_and_wave"] == {"hosts": 3, "cost_per_hour": 9}

    workload["limits"] = {"ttft_ms": 5}
    local.write(**settings, bench={"loadgen": "server", "rate": 200, "seconds": 0.2})
    refused = local.pyinfra("bench", "-y", status=1)

    assert "llm: LoadGen says INVALID: a p99 latency is over its limit" in refused.output
    assert logged(local.results("@local") / "replica-0/loadgen")["result_validity"] == "INVALID"
