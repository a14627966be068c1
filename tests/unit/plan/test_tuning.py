import pytest

from inferfleet.errors import Failure
from inferfleet.fleet import load_fleet
from inferfleet.plan.workloads.tuning import Candidate, candidates
from inferfleet.results.analysis.tuning import Trial, Tuning

FLEET = """\
groups: {pool: {hosts: [a]}}
services:
  llm:
    group: pool
    engine: command
    command: [serve]
    model: /m
"""
TWO = [1, 2]
FAST, SLOW = (Candidate({("args", "--speed"): speed}) for speed in ("fast", "slow"))


@pytest.fixture
def service(tmp_path):
    def load(*lines):
        (tmp_path / "f.yaml").write_text(FLEET + "".join(f"    {line}\n" for line in lines))
        return load_fleet(tmp_path / "f.yaml").fleet.services["llm"]

    return load


def test_every_combination_is_tried_but_the_current_one(service):
    tuned = service("args: {batch: 8}", "tune: {args: {batch: [8, 16, 16]}, env: {A: [x, null]}}")

    assert list(map(str, candidates(tuned))) == ["A=x", "A=null", "batch=16 A=x", "batch=16 A=null"]


def test_more_replicas_share_the_hosts_load(service):
    tuned = service("workload: {concurrency: 8, requests: 30}", "tune: {replicas: [1, 4]}")

    (applied,) = (candidate.applied_to(tuned) for candidate in candidates(tuned))

    assert (applied.replicas, applied.workload.concurrency, applied.workload.requests) == (4, 2, 8)


@pytest.mark.parametrize(
    "value", ["1.10", "on", "'true'", "true", "'a: #b'", "''", "[a, 1]", "{a: 1}"]
)
def test_the_printed_lines_give_the_service_that_was_tried(service, value):
    tuned = service(
        f"tune: {{args: {{-x: [{value}], long_name: 2}}, env: {{A: '1'}}, replicas: 2}}"
    )
    (candidate,) = candidates(tuned)

    pasted, tried = service(*candidate.lines()), candidate.applied_to(tuned)

    for key in ("args", "env", "replicas", "load"):
        assert getattr(pasted, key) == getattr(tried, key)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("tune: {}", "give values to try"),
        ("tune: {args: {a: []}}", "has no values to try"),
        (f"tune: {{args: {dict.fromkeys('abcdefghi', TWO)}}}", "512 candidates"),
        ("bench: {command: [x], repeats: 2}", "does not apply to a command"),
        ("bench: {command: [x], collect: ../a}", "only files in the command's own folder"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(service, line, complaint):
    with pytest.raises(Failure, match=f"f.yaml:8: .*{complaint}"):
        service(line)


def trial(candidate, host, *rates):
    repeats = [{"output_throughput": rate} for rate in rates]
    return Trial(candidate, host, {**repeats[0], "repeats": repeats})


def test_a_candidate_is_held_against_the_current_settings_on_its_own_host():
    now = Candidate()
    trials = [
        trial(now, "a", 200),
        trial(SLOW, "a", 210),
        trial(now, "b", 100),
        trial(FAST, "b", 150),
    ]

    assert [one.candidate for one in Tuning("llm", trials).ranking()] == [FAST, SLOW]


@pytest.mark.parametrize(("rates", "winner"), [((120, 122, 118), FAST), ((115, 90, 105), None)])
def test_a_gain_within_noise_is_no_winner(rates, winner):
    pair = (trial(Candidate(), "a", 100, 102, 98), trial(FAST, "a", *rates))

    assert Tuning("llm", confirmation=pair).winner == winner
