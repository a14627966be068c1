"""Cost, size and the verdict on limits, against figures that are worked out in the comments."""

import csv
import io

import pytest

from inferfleet.plan.workloads.tuning import Candidate
from inferfleet.probe.llm.client import Record
from inferfleet.probe.stats.summary import figures
from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.analysis.tuning import Trial, Tuning
from inferfleet.results.analysis.verdicts import verdict_on
from inferfleet.results.report import reports
from inferfleet.results.storage.folder import write_json, write_run
from inferfleet.results.storage.reader import Measured, read_run
from tests.support.commands import invoke
from tests.support.runs import WORKLOAD, tally_of

LIMITS = {"ttft_ms": 1000, "tpot_ms": 200}


def reply(first, tokens):
    """It has 500 tokens in, and its last token comes after 10 s."""
    return Record(0, 10, 200, None, [first, 10], 500, tokens, False, "length")


def summary(*records, limits=LIMITS, embeds=False):
    found = figures(tally_of(records), limits, embeds)
    return found | {"limits": limits, "workload": WORKLOAD}


# In 10 s: 100 + 400 tokens within the limits, and 1,500 that began too late. So 50 a second.
MIXED = summary(reply(0.5, 100), reply(0.5, 400), reply(2, 1500))
# 100 a second.
QUICK = summary(reply(0.5, 1000))


def held(rate, **more):
    return QUICK | {"scenario": "server", "sustained_rate": rate, "failing_rate": 2 * rate, **more}


def write(folder, *summaries, prices=(), name="llm", **facts):
    hosts = {}
    for number, one in enumerate(summaries):
        write_json(folder / f"n{number}" / name / "summary.json", one)
        price = {"cost_per_hour": prices[number]} if prices else {}
        hosts[f"n{number}"] = {"services": {name: {"results": folder.name, **price, **facts}}}
    write_run(folder, {"outcome": "succeeded", "hosts": hosts})
    return folder


@pytest.mark.parametrize(
    ("summaries", "prices", "line"),
    [
        # 50 a second are 180,000 an hour, and 9 / 0.18 = 50.
        ([MIXED], [9], "50.0 for a million output tokens within the limits, at 9.00 an hour"),
        # 150 a second are 540,000 an hour, and 27 / 0.54 = 50.
        ([MIXED, QUICK], [7, 20], "50.0 for a million output tokens within the limits, at 27.00"),
        # A host that meets no limit is paid for all the same: 18 / 0.36 = 50.
        ([QUICK, summary(reply(2, 900))], [9, 9], "50.0 for a million output tokens"),
        # 500 tokens in 10 s, and 0.9 / 0.18 = 5.
        ([summary(reply(0.5, 0), reply(2, 0), embeds=True)], [0.9], "5.00 for a million input"),
        ([summary(reply(2, 900))], [9], "no figure, as no request met the limits"),
        # 10 tokens are over a second apart.
        ([summary(reply(0.5, 10))], [9], "no figure, as no request met the limits"),
        ([QUICK, QUICK], [9, None], "no figure, as some hosts have no cost_per_hour"),
    ],
)
def test_a_million_tokens_cost_the_hour_over_the_tokens_within_the_limits(summaries, prices, line):
    hosts = [
        Measured("a", one, service={"cost_per_hour": price})
        for one, price in zip(summaries, prices, strict=True)
    ]

    (cost,) = (text for text in verdict_on(Fleetwide("llm", hosts)).details if "Cost" in text)

    assert cost.startswith(f"Cost: {line}")


def test_the_report_has_each_hosts_cost(tmp_path):
    texts = reports(read_run(write(tmp_path, MIXED, QUICK, prices=[9, 9])))

    costs = [row["cost_per_million_tokens"] for row in csv.DictReader(io.StringIO(texts["csv"]))]
    # 18 / 0.54, 9 / 0.18 and 9 / 0.36.
    assert costs == ["33.333333", "50.0", "25.0"]
    assert "<th>cost of a million output tokens</th>" in texts["html"]


def test_compare_shows_a_higher_price_and_calls_it_no_regression(tmp_path):
    runs = [write(tmp_path / str(price), QUICK, prices=[price]) for price in (9, 18)]

    compared = invoke("compare", *runs, "--json")

    cost = compared.json["services"][0]["figures"][-1]
    assert (cost["name"], cost["before"], cost["after"]) == (
        "cost of a million output tokens",
        pytest.approx(25),
        pytest.approx(50),
    )
    assert compared.status == 0


def test_tune_gives_each_trials_cost():
    tuning = Tuning("llm", [Trial(Candidate(), "a", MIXED | {"cost_per_hour": 9})])

    assert tuning.rows()[0][-1] == "200 tokens/s (a million output tokens cost 50.0)"
    assert tuning.as_json()["trials"][0]["cost_per_million_tokens"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("rate", "capacity", "rollout", "hosts"),
    [
        # 6.25 is 7. Of 8, 2 are out; of 9, 2; of 10, 2. A run without the key has 1 and 25%.
        (25, 4, None, [7, 8, 9, 10]),
        (2.1, 0.3, None, [7, 8, 9, 10]),
        # A wave is never less than a host.
        (1, 4, None, [1, 2, 2, 3]),
        # Of 13, 6 are out; of 15, 7.
        (25, 4, {"canary": "1", "wave": "50%"}, [7, 8, 13, 15]),
        (25, 4, {"canary": "3", "wave": "2"}, [7, 8, 10, 11]),
        # Of 133, 33 are out; of 134, 33.
        (400, 4, {"canary": "0", "wave": "25%"}, [100, 101, 133, 134]),
        (25, 4, {"canary": "1", "wave": "100%"}, [7, 8, None, None]),
    ],
)
def test_size_counts_the_traffic_a_spare_and_a_wave(tmp_path, rate, capacity, rollout, hosts):
    run = write(tmp_path, held(capacity), prices=[2.5], **({"rollout": rollout} if rollout else {}))

    needs = invoke("size", run, "--rate", rate, "--json").json["needs"]

    assert list(needs.values()) == [n and {"hosts": n, "cost_per_hour": 2.5 * n} for n in hosts]


def test_size_counts_whole_replicas_and_goes_by_the_slowest(tmp_path):
    rank = {"hosts": ["a", "b"], "index": 0}
    run = write(tmp_path, held(8), held(4), prices=[20, 20], rank=rank)

    sized = invoke("size", run, "--rate", 10)

    # 2.5 replicas are 3, of two hosts at 10 each. Of 4 or 5 replicas, 1 is out.
    rows = [line.split()[-2:] for line in sized.stdout.splitlines() if line.endswith(".00")]
    assert rows == [["6", "60.00"], ["8", "80.00"], ["8", "80.00"], ["10", "100.00"]]
    assert "A replica of 2 hosts holds 4.00 requests/s" in sized.stdout
    assert "This goes by the slowest, n1. The fastest holds 8.00." in sized.stdout


def test_size_takes_a_closed_loops_best_load_that_held_and_a_price_that_is_given(tmp_path):
    sweep = [
        QUICK | {"max_concurrency": 1},
        QUICK | {"max_concurrency": 3, "request_throughput": 9},
    ]
    run = write(tmp_path, MIXED | {"max_concurrency": 3, "sweep": sweep})

    sized = invoke("size", run, "--rate", 1, "--cost-per-hour", 3, "--json").json

    # One request in 10 s. The repeats have overruled the sweep at concurrency 3.
    assert (sized["capacity"], sized["needs"]["traffic"]) == (
        0.1,
        {"hosts": 10, "cost_per_hour": 30},
    )
    assert sized["warnings"][0].startswith("A closed loop has no bursts")


@pytest.mark.parametrize(
    ("measured", "options", "message"),
    [
        (MIXED, (), "No load on n0 is known to hold the latency limits. Measure with scenario"),
        (QUICK | {"scenario": "server", "unconfirmed_rate": 3}, (), "The run's report says why"),
        (held(4, outcome="interrupted"), (), "The benchmark of n0 did not finish"),
        ({}, (), "has measured nothing"),
        (held(4), ("--service", "lm"), 'has not measured "lm". Did you mean "llm"?'),
        (held(4) | {"sustained_rate": "many"}, (), "the results are damaged"),
    ],
)
def test_size_says_why_it_has_no_answer(tmp_path, measured, options, message):
    refused = invoke("size", write(tmp_path, measured), "--rate", 1, *options)

    assert (refused.status, message in refused.stderr) == (1, True), refused.output


@pytest.mark.parametrize(("stated", "colour"), [(LIMITS, "faulty"), ({}, "doubted")])
def test_the_verdict_is_not_green_while_one_host_is_over_a_limit(tmp_path, stated, colour):
    # At equal throughput, so that neither is a straggler.
    run = write(tmp_path, QUICK, summary(reply(1.001, 1000)), limits=stated)

    printed = invoke("report", run).stdout

    line = "n1: the p99 is over the limit of 1,000 ms (first token)."
    assert f'<div class="verdict {colour}">' in (run / "report.html").read_text()
    assert f"- **{line}**" in (run / "report.md").read_text()
    assert line in printed


def test_the_verdict_is_green_at_the_limit(tmp_path):
    run = write(tmp_path, summary(reply(1, 1000)), limits=LIMITS)

    assert '<div class="verdict">' in reports(read_run(run))["html"]


def test_the_pooled_p99_can_be_over_a_limit_where_no_hosts_is():
    # Of 51, the p99 is halfway to the slowest: 900 ms. Of 102, it is 99% of the way.
    records = [reply(0.1, 1000)] * 50 + [reply(1.7, 1000)]
    hosts = [Measured(name, summary(*records), service={"limits": LIMITS}) for name in "ab"]
    for one in hosts:
        one.recorded = [tally_of(records)]

    faults = verdict_on(Fleetwide("llm", hosts)).faults

    assert faults == ["Pooled: the p99 is over the limit of 1,000 ms (first token)."]


def test_a_run_that_loadgen_no_longer_finds_valid_is_a_regression(tmp_path):
    test = {"version": "6", "scenario": "server", "result": "VALID", "valid": True, "reasons": []}
    before = write(tmp_path / "a", QUICK | {"loadgen": test})
    after = write(tmp_path / "b", QUICK | {"loadgen": test | {"result": "INVALID", "valid": False}})

    assert [invoke("compare", *runs).status for runs in ((before, after), (after, before))] == [
        3,
        0,
    ]
