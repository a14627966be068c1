"""What checks expect of an answer, and the distances by which drift is judged."""

import json
import math

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.fleet import Check
from inferfleet.plan.rollout.drift import distance, is_same_model, outliers
from inferfleet.plan.rollout.questions import Pairing
from inferfleet.probe.llm.stream import Stream
from inferfleet.probe.quality.expectations import unmet
from inferfleet.probe.quality.haystack import hide
from inferfleet.probe.quality.schemas import flaws_of, violations

NAMES = st.sampled_from("ab")
PLAIN = st.sampled_from([None, True, 0, 1, 2.0, 2.5, "", "a", "ba"])
VALUES = st.recursive(PLAIN, lambda one: st.lists(one) | st.dictionaries(NAMES, one), max_leaves=4)
TYPES = st.sampled_from(["object", "array", "string", "boolean", "null", "integer", "number"])
BOUNDS = ["minimum", "exclusiveMaximum", "maxLength", "minItems"]
LEAVES = st.one_of(
    st.booleans(),
    st.fixed_dictionaries({"type": TYPES | st.lists(TYPES, min_size=1, unique=True)}),
    st.dictionaries(st.sampled_from(BOUNDS), st.integers(0, 2)),
    st.fixed_dictionaries({"enum": st.lists(PLAIN, min_size=1)}),
    st.just({"pattern": "^a"}) | st.just({"required": ["a"]}) | st.just({"$ref": "#/$defs/one"}),
)


def around(inner):
    several = dict.fromkeys(("anyOf", "oneOf", "allOf"), st.lists(inner, min_size=1, max_size=2))
    parts = {
        "items": inner,
        "additionalProperties": inner,
        "properties": st.dictionaries(NAMES, inner),
    }
    return st.fixed_dictionaries({}, optional=several | parts)


@given(st.lists(VALUES, min_size=8, max_size=8), st.recursive(LEAVES, around, max_leaves=4))
def test_a_schema_is_judged_as_the_reference_library_judges_it(values, inner):
    schema = {"$defs": {"one": {"const": 1}}, "allOf": [inner]}
    reference = jsonschema.Draft202012Validator(schema)

    assert list(flaws_of(schema)) == []
    assert [not any(violations(one, schema)) for one in values] == [
        *map(reference.is_valid, values)
    ]


@pytest.mark.parametrize(
    ("settings", "text", "fault"),
    [
        ({"matches": r"\b4\d\b"}, "It is 42.", None),
        ({"matches": r"\b4\d\b"}, "It is 420.", r'match "\\b4\\d\\b"'),
        ({"json_schema": {"type": "number"}}, " 1.5\n", None),
        ({"json_schema": {"type": "number"}}, "NaN", "be JSON"),
        ({"json_schema": {}}, "```json\n{}\n```", "be JSON"),
        (
            {"json_schema": {"items": {"enum": [1]}}},
            "[1, true]",
            'fit the schema ($[1] is true, against "enum": [1])',
        ),
        ({"json_schema": {}, "contains": "b"}, '"a"', 'contain "b"'),
    ],
)
def test_an_answer_is_held_to_each_expectation(settings, text, fault):
    reply = Stream()
    reply.text = text

    assert unmet(Check(prompt="a", **settings).asked(128), reply) == fault


def test_a_whole_reply_gives_the_logprobs_of_the_completions_route():
    """In the shape of vLLM 0.30.0."""
    logprobs = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1, "b": -2}]}
    reply = Stream()

    reply.read_whole(json.dumps({"choices": [{"text": "a", "logprobs": logprobs}]}).encode(), 0)

    top = [{"token": "a", "logprob": -1}, {"token": "b", "logprob": -2}]
    assert reply.logprobs == [{"token": "a", "top_logprobs": top}]


def test_a_hidden_fact_is_far_from_its_question():
    prompt = hide("The code is 7312.", "What is the code?", 4000)

    assert 0.05 < prompt.index("7312") / len(prompt) < 0.15
    assert prompt.endswith("What is the code?")
    assert 3200 < len(prompt.split()) < 3600


def fingerprint(*positions):
    listed = [
        (max(one, key=one.get), {t: math.log(p) for t, p in one.items()}) for one in positions
    ]
    return {"version": 1, "route": "chat", "replies": [listed]}


def test_positions_count_up_to_the_first_token_that_differs():
    old = fingerprint({"a": 0.5, "b": 0.25}, {"c": 0.5, "d": 0.25}, {"e": 0.9})
    new = fingerprint({"a": 0.5, "b": 0.25}, {"c": 0.25, "d": 0.5}, {"f": 0.9})

    assert distance(old, new) == pytest.approx((0 + 0.25 * math.log(2)) / 2)


def test_lists_with_nothing_in_common_are_far_apart():
    assert distance(fingerprint({"a": 0.9, "b": 0.05}), fingerprint({"c": 0.9, "d": 0.05})) > 2


def test_an_outlier_needs_a_majority_to_differ_from():
    usual, odd = fingerprint({"a": 0.9}), fingerprint({"a": 0.5})

    assert [*outliers(dict(enumerate([odd, usual, usual])), 0.01)] == [0]
    assert outliers(dict(enumerate([odd, odd, usual, usual])), 0.01) == {}


def test_the_chance_of_a_loss_is_binomial():
    # 8 lost and 2 gained: (1 + 10 + 45) / 1024.
    pairing = Pairing("1" * 8 + "00" + "10" * 5, "0" * 8 + "11" + "10" * 5)

    assert (pairing.drop, pairing.chance) == (6 / 20, 56 / 1024)


@pytest.mark.parametrize(
    ("name", "is_same"),
    [
        *(
            (f"Llama-3.1-8B{end}", True)
            for end in ("", "-FP8-dynamic", ".Q4_K_M", "-quantized.w4a16")
        ),
        *((other, False) for other in ("Llama-3.1-8B-Instruct", "Llama-3.1-70B", "Llama-3.2-8B")),
    ],
)
def test_a_model_is_the_same_at_another_precision(name, is_same):
    one, other = ({"model": {"id": f"{n}-{len(n):010}"}} for n in ("llama-3.1-8b", name))

    assert is_same_model(one, other) == is_same
