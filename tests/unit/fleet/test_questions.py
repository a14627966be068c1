"""Checks in the fleet file, and files of questions."""

import pytest

from inferfleet.errors import Failure
from inferfleet.fleet import Check, load_fleet
from inferfleet.fleet.inputs.questions import read_questions

FLEET = """\
groups: {pool: {hosts: [a]}}
services:
  llm:
    group: pool
    engine: vllm
    model: /m
    checks:
      - %s
"""
TOOL = "{name: f, parameters: {type: object, properties: {n: {type: integer, maximum: 5}}}}"


@pytest.fixture
def asked(tmp_path):
    def load(check):
        (tmp_path / "fleet.yaml").write_text(FLEET % check)
        return load_fleet(tmp_path / "fleet.yaml").fleet.services["llm"].checks[0].asked(128)

    return load


def test_a_check_of_the_released_form_is_stored_as_it_was(asked):
    stored = {"prompt": "a", "contains": "b", "chat": False, "max_tokens": 64, "may_think": True}

    assert asked("{prompt: a, contains: b}") == stored


def test_tools_are_sent_in_openais_form_with_their_numbers(asked):
    check = asked(f"{{prompt: a, tools: {TOOL}, calls: f, request: {{tool_choice: required}}}}")

    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    assert (check["chat"], check["request"]) == (True, {"tools": [tool], "tool_choice": "required"})


def test_an_image_goes_with_the_prompt_after_the_messages(asked, tmp_path):
    (tmp_path / "red.png").write_bytes(b"PNG")

    check = asked(
        "{messages: [{role: system, content: 007}], prompt: a, image: red.png, matches: b}"
    )

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}}
    assert check["messages"] == [
        {"role": "system", "content": "007"},
        {"role": "user", "content": [image, {"type": "text", "text": "a"}]},
    ]


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        ("{prompt: a, matches: '(('}", "matches: this is not a regular expression"),
        (f"{{prompt: a, tools: {TOOL}, calls: g}}", 'calls: there is no tool "g"'),
        (f"{{prompt: a, tools: {TOOL}}}", "contains: this key is required, or else"),
        ("{prompt: a, tools: [{description: f}], calls: f}", "write a tool as {name: NAME"),
        ("{prompt: a, json_schema: {type: text}}", 'json_schema: "type" cannot be "text"'),
        ("{prompt: a, json_schema: {items: {not: {}}}}", 'cannot check the keyword "not"'),
        ("{prompt: a, json_schema: {$ref: '#/$defs/a'}}", '"$ref" cannot be'),
        ("{prompt: a, image: none.png, contains: b}", "image: cannot read"),
        ("{messages: [{content: a}], contains: b}", "write a message as {role"),
        ("{fact: a, contains: b}", "prompt: this key is required"),
        ("{prompt: a, contains: b, request: {stream: true}}", "request.stream: inferfleet sets"),
    ],
)
def test_a_check_that_cannot_work_is_refused_at_its_line(asked, check, fault):
    with pytest.raises(Failure, match=r"fleet.yaml:8: services.llm.checks\[0\]") as failure:
        asked(check)

    assert fault in str(failure.value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl", '{"id": 1, "prompt": "84 \u00f7 2?", "contains": 42, "max_tokens": 8}\n'),
        (
            "q.json",
            '[{"Prompt": "84 \u00f7 2?", "contains": "42", "maxTokens": 8, "matches": null}]',
        ),
        ("q.csv", "\ufeffPrompt;Contains;Matches;Max Tokens\r\n84 \u00f7 2?;42;;8\r\n"),
        ("q.tsv", "input\tcontains\tmax_tokens\n\n84 \u00f7 2?\t42\t8"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_each_form_of_file_gives_the_same_question(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))

    (question,) = read_questions(tmp_path / name, "generate")

    assert question.check == Check(prompt="84 \u00f7 2?", contains="42", max_tokens=8)


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("q.txt", "What is 6 times 7?", "q.txt:1: contains: this key is required"),
        ("q.csv", "prompt,answer\na,b", 'q.csv:2: "answer" does not say how to compare'),
        ("q.csv", "prompt,json_schema\na,{", "q.csv:2: json_schema: this is not JSON"),
        ("q.jsonl", '\n{"prompt": "a", "contain": "b"}', "q.jsonl:2: contain: unknown key"),
        ("q.jsonl", '{"prompt": "a", "contains": "b", "contains": "c"}', "duplicate key"),
        ("q.jsonl", '{"prompt": "a", "near": "b", "far": "c"}', "near: task generate is checked"),
        ("q.jsonl", "", "it holds 0 questions"),
    ],
)
def test_a_fault_in_a_file_names_its_line(tmp_path, name, text, fault):
    (tmp_path / name).write_text(text)

    with pytest.raises(Failure) as failure:
        read_questions(tmp_path / name, "generate")

    assert fault in str(failure.value)
