import json
import random
from pathlib import Path

import pytest

from inferfleet.results.analysis.comparison import compare
from inferfleet.results.storage.reader import Measured, RunResults
from tests.support.commands import invoke
from tests.support.runs import WORKLOAD, measure, write_results

PAIRS = 200
# One request on each of four places, so that 200 pairs take little time.
BRIEF = WORKLOAD | {"output_tokens": 4, "concurrency": 4, "requests": 4}


def run_of(summary):
    return RunResults(Path(), {}, {"llm": [Measured("node", summary)]})


def test_equal_runs_pass_and_a_tenth_slower_is_caught(record_property):
    chance, alarms = random.Random(0), {1: 0, 1.1: 0}
    for _ in range(PAIRS):
        before = run_of(measure(1, chance, noise=0.03, workload=BRIEF)[0])
        for slowness in alarms:
            after = run_of(measure(slowness, chance, noise=0.03, workload=BRIEF)[0])
            alarms[slowness] += compare(before, after)[0].is_regression

    record_property("alarms", alarms)
    assert alarms[1] <= 0.05 * PAIRS
    assert alarms[1.1] >= 0.9 * PAIRS


def test_a_regression_is_told_with_what_changed_in_the_set_up(tmp_path):
    before = write_results(tmp_path / "a", {"n1": 1, "n2": 1})
    flags = ["--max-num-seqs 4", "--api-key hunter22"]
    after = write_results(tmp_path / "b", {"n1": 1.2, "n2": 1.2}, flags=flags, seed=1)

    worse, better = invoke("compare", before, after), invoke("compare", after, before, "--json")

    assert (worse.status, better.status) == (3, 0)
    assert "--max-num-seqs 4" in worse.output
    assert "hunter22" not in worse.output + better.output
    figure = better.json["services"][0]["figures"][0]
    assert (figure["key"], figure["verdict"]) == ("output_throughput", "better")
    assert figure["bounds"][0] < 1.2 < figure["bounds"][1]
    assert invoke("compare", before, after, "--tolerance", "30").status == 0


def test_different_workloads_are_refused(tmp_path):
    before = write_results(tmp_path / "a", {"n1": 1})
    after = write_results(tmp_path / "b", {"n1": 1}, workload=WORKLOAD | {"input_tokens": 64})

    refused = invoke("compare", before, after)

    assert refused.status == 1
    assert "input_tokens: 512 against 64" in refused.output


@pytest.mark.parametrize(
    ("changes", "is_regression"),
    [
        ({}, False),
        ({"failed": 1}, True),
        ({"output_throughput": 96}, False),
        ({"output_throughput": 85}, True),
    ],
)
def test_summaries_without_repeats_or_a_scenario_are_compared_too(changes, is_regression):
    plain = {"workload": WORKLOAD, "num_prompts": 9, "completed": 9, "failed": 0}
    plain["output_throughput"] = 100

    (found,) = compare(run_of(plain), run_of(plain | changes))

    assert found.is_regression == is_regression
    assert "3% is assumed" in found.notes[0]


@pytest.mark.parametrize(("held", "is_regression"), [(9.6, False), (8, True)])
def test_a_server_is_judged_by_the_rate_that_it_holds(held, is_regression):
    summary = measure(1, random.Random(0))[0] | {"scenario": "server"}
    before, after = (
        run_of(summary | {"sustained_rate": rate, "failing_rate": rate * 1.04})
        for rate in (10, held)
    )

    assert compare(before, after)[0].is_regression == is_regression


def test_a_host_that_could_not_be_measured_is_a_regression(tmp_path):
    before, after = (write_results(tmp_path / name, {"n1": 1, "n2": 1}) for name in "ab")
    (after / "n2/llm/summary.json").unlink()

    result = invoke("compare", before, after)

    assert (result.status, "Not measured after: n2" in result.output) == (3, True)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'{\n"completed": ', "bad.json:2: this is not JSON"),
        (b"[" * 100_000, "this is not JSON"),
        (b"[1]", "the results are damaged"),
        (b'{"format": 2}', "of a newer inferfleet"),
        (b'{"a": 1}', "no summary of a benchmark"),
        (b'{"completed": "x", "workload": {"a": 1}}', "the results are damaged"),
    ],
    ids=range(6),
)
def test_what_is_no_result_is_named(tmp_path, content, complaint):
    (tmp_path / "bad.json").write_bytes(content)

    result = invoke("compare", tmp_path / "bad.json", tmp_path / "bad.json")

    assert (result.status, complaint in result.output) == (1, True), result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_summary_is_read_as_any_shell_redirects_it(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text(json.dumps(measure(1, random.Random(0))[0]), encoding)

    assert invoke("compare", path, path).output.endswith("No regression.\n")
