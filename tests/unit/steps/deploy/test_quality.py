"""The gates `questions` and `drift`, checks of tool calls, and `eval`."""

import json

import pytest

from inferfleet.results.analysis.comparison import compare
from inferfleet.results.storage.reader import read_run
from tests.support.memory.fleet import Fleet

pytestmark = pytest.mark.long

TOOL = {"name": "weather", "parameters": {"type": "object", "required": ["city"]}}
RIGHT = '{"city": "Paris"}'


def forgetting(*numbers):
    return tuple(f" {number}?" for number in numbers)


@pytest.fixture
def fleet(serving):
    made = serving(3, gateway=True)
    rows = ({"prompt": f"Question {number}?", "contains": "Paris"} for number in range(100))
    (made.folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return made


def release(fleet, note, quality=(), **behaviour):
    fleet.release(note, quality={"questions": "questions.jsonl", **dict(quality)}, **behaviour)


def asked(fleet):
    return [host for host, step in fleet.requests if step == "put_questions"]


def test_a_release_that_gets_fewer_right_stops_at_the_canary(fleet):
    release(fleet, "new", forgets=forgetting(*range(3, 15)))

    output = fleet.serve(status=1).output

    assert 'stopped at gate "questions" on node1' in output
    assert "it gets 88 of 100 questions right, against 100 (12 lost, 0 gained)" in output
    assert 'questions.jsonl:4: the answer to "Question 3?" should contain "Paris"' in output
    assert "and 2 more." in output
    assert fleet.starts() == [["old", "new", "old"], ["old"], ["old"]]
    assert not fleet.lost_requests


def test_only_the_canary_is_asked_and_the_old_release_only_once(fleet):
    release(fleet, "new")
    fleet.serve()
    assert asked(fleet) == ["node1", "node1"]
    assert fleet.summary("node3")["quality"]["questions"]["outcomes"] == "1" * 100

    release(fleet, "newer")
    fleet.serve("--limit=node2")
    assert asked(fleet) == ["node2"]
    fleet.serve()
    assert asked(fleet) == []


@pytest.mark.parametrize(
    ("lost", "gained", "max_drop", "outcome"),
    [
        (2, 0, "2%", "passes"),
        (9, 6, "2%", "passes"),
        (6, 0, "2%", "warns"),
        (7, 0, "2%", "fails"),
        (7, 0, 0.1, "passes"),
    ],
)
def test_a_drop_must_be_beyond_the_limit_and_beyond_noise(fleet, lost, gained, max_drop, outcome):
    fleet.behave("old", forgets=forgetting(*range(50, 50 + gained)))
    release(fleet, "new", {"max_drop": max_drop}, forgets=forgetting(*range(lost)))

    output = fleet.serve("--limit=node1", status=int(outcome == "fails")).output

    assert ("noise could explain that" in output) == (outcome == "warns")


def test_a_new_host_is_held_to_what_the_others_answered(fleet):
    release(fleet, "new")
    fleet.serve()
    fleet.pyinfra("remove", "-y", "--limit=node3")
    release(fleet, "newer", forgets=forgetting(*range(20)))

    assert 'gate "questions" on node3' in fleet.serve(status=1).output
    assert fleet.running()[:2] == ["new"] * 2


def test_a_fault_in_the_questions_is_found_before_any_change(fleet):
    (fleet.folder / "questions.jsonl").write_text(
        '{"prompt": "a", "contains": "b"}\n{"prompt": "c"}'
    )
    release(fleet, "new")

    output = fleet.serve(status=1).output

    assert "questions.jsonl:2: contains: this key is required" in output
    assert "No host was changed" in output


@pytest.mark.parametrize(
    ("confidence", "max_drift", "said"),
    [
        (0.79, 0.01, "answers like release"),
        # 0.8 ln(0.8 / 0.6) + 0.19 ln(0.19 / 0.39)
        (0.6, None, "KL divergence 0.094, limit 0.01. To stop such a release"),
        (0.6, 0.01, 'stopped at gate "drift" on node1'),
        (0.6, 0.1, "KL divergence 0.094, limit 0.1"),
        (None, 0.01, "drift is skipped, as the engine gives no logprobs"),
    ],
)
def test_drift_warns_unless_it_is_a_gate(fleet, confidence, max_drift, said):
    fleet.behave("old", confidence=0.8)
    fleet.release("new", confidence=confidence, quality={"max_drift": max_drift})

    assert said in fleet.serve(status=int("stopped" in said)).output


def test_an_engine_that_dies_of_being_asked_for_logprobs_does_not_pass(fleet):
    fleet.release("new", exits_at_logprobs=True)

    output = fleet.serve("--limit=node1", status=1).output

    assert 'stopped at gate "requests" on node1' in output
    fleet.assert_whole("old")


def test_drift_is_skipped_for_another_model_but_not_for_another_precision(fleet):
    fleet.behave("old", confidence=0.8)
    for name, said in (("model-Q4_K_M", 'gate "drift"'), ("other", "as the model has changed")):
        (fleet.folder / name).mkdir()
        (fleet.folder / name / "weights.bin").write_text(name)
        fleet.release("new", confidence=0.6, model=f"./{name}", quality={"max_drift": 0.01})

        assert said in fleet.serve(status=None).output


def test_a_changed_space_of_embeddings_is_found(folder):
    fleet = Fleet(folder)
    embedder = {"task": "embed", "embeds": True, "checks": []}
    fleet.release("old", **embedder)
    fleet.serve()
    fleet.release("new", vector=(2, 1), **embedder)

    assert "embed your texts again" in fleet.serve().output
    assert fleet.summary("node1")["quality"]["drift"]["value"] == pytest.approx(0.195, abs=0.005)


def test_the_host_that_answers_unlike_its_peers_is_named(fleet):
    fleet.release("new", confidence=0.8, odd_on="node2")

    output = fleet.serve().output

    assert "[node2] replica 0 of llm answers unlike its peers" in output
    assert output.count("unlike its peers") == 1


@pytest.mark.parametrize(
    ("calls_with", "fault"),
    [
        ((RIGHT, RIGHT), None),
        (None, "should call weather, but is"),
        (('{"city": ', RIGHT), "should give weather arguments that are JSON"),
        ((RIGHT, "{}"), 'lacks "city"), but is "weather({})". Only its streamed answer is right.'),
        (('{"city": "Rome"}', RIGHT), 'should contain "Paris"'),
    ],
)
def test_a_tool_must_be_called_rightly_both_streamed_and_whole(fleet, calls_with, fault):
    check = {"prompt": "Is it warm?", "tools": [TOOL], "calls": "weather", "contains": "Paris"}
    fleet.release("new", calls_with=calls_with, checks=[check])

    output = fleet.serve("--limit=node1", status=int(bool(fault))).output

    assert (fault or 'answers "Is it warm?" as it should') in output


def test_a_restart_runs_the_stored_check_of_a_tool(fleet):
    check = {"prompt": "Is it warm?", "tools": [TOOL], "calls": "weather"}
    fleet.release("new", calls_with=(RIGHT, RIGHT), checks=[check])
    fleet.serve()
    fleet.behave("new")

    assert "should call weather" in fleet.restart("--limit=node1", status=1).output


def test_eval_holds_what_serves_to_its_verification_and_restarts_nothing(fleet):
    release(fleet, "new", {"max_drift": 0.01}, confidence=0.8)
    fleet.serve()
    starts = fleet.starts()

    assert "Questions: 100 of 100 right" in fleet.pyinfra("eval", "-y").output
    assert asked(fleet) == ["node1", "node2", "node3"]
    fleet.behave("new", confidence=0.8, odd_on="node3", forgets=forgetting(*range(10)))
    output = fleet.pyinfra("eval", "-y", status=1).output

    assert "it gets 90 of 100 questions right, against 100 (10 lost, 0 gained) when it" in output
    assert "All hosts: its answers fall short." in (fleet.runs()[-1] / "report.md").read_text()
    assert "answers unlike its peers" in fleet.record()["hosts"]["node3"]["failure"]
    assert "unlike" not in fleet.record()["hosts"]["node2"]["failure"]
    assert (fleet.starts(), fleet.lost_requests) == (starts, [])


@pytest.mark.parametrize(("lost", "is_worse"), [(2, False), (10, True)])
def test_compare_pairs_the_questions_of_a_rollout_and_an_eval(fleet, lost, is_worse):
    release(fleet, "new", confidence=0.8)
    fleet.serve()
    rollout = read_run(fleet.runs()[-1])
    fleet.behave("new", confidence=0.6, forgets=forgetting(*range(lost)))
    fleet.pyinfra("eval", "-y", status=int(is_worse))

    (found,) = compare(rollout, read_run(fleet.runs()[-1]))

    assert found.quality == [
        f"{100 - lost} of 100 questions right, against 100 ({lost} lost, 0 gained)"
        + (": worse." if is_worse else "."),
        "The answers are unlike: KL divergence 0.094, limit 0.01.",
    ]
    assert found.is_regression == is_worse
