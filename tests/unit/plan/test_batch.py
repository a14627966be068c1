import json
from dataclasses import replace

import pytest

from inferfleet.accelerators import Hardware
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.inputs import prompts as prompt_files
from inferfleet.fleet.inputs.prompts import Prompt, read_prompts
from inferfleet.plan.workloads.batches import BatchSpec, find_room
from inferfleet.results.storage.batch_outputs import Outputs
from tests.support.controller import json_lines
from tests.support.rendering import CPU
from tests.unit.plan.test_plan import RUNNING, host, spec


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    text = newline.join(["é one\u2028", " ", " two "])
    rows = newline.join(['{"id": 7, "text": "é\\n"}', "", '"two"', ""])

    assert read(tmp_path, "p.txt", text.encode(encoding)) == [
        Prompt(1, "é one\u2028"),
        Prompt(3, " two "),
    ]
    assert read(tmp_path, "p.JSONL", rows.encode(encoding)) == [
        Prompt(1, "é\n", 7),
        Prompt(3, "two"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n \n", "it holds 0 prompts"),
        ("p.txt", b"one\ncaf\xe9", r"p\.txt:2: this is not UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), r"p\.txt:1: this holds a NUL"),
        ("p.txt", '{"question": "a"}', r"p\.txt:1: expected text under just one of"),
        ("p.json", '[\n{"prompt": a}\n]', r"p\.json:2: not JSON.*a line of its own"),
        ("p.jsonl", '"a"\n{"question": "b"}', r"p\.jsonl:2: expected text under just one of"),
        ("p.jsonl", '{"prompt": "a", "input": "b"}', "just one of"),
        ("p.jsonl", '{"prompt": ""}', "the prompt is empty"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "half a character"),
        ("p.jsonl", "[" * 100_000, "not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_of_prompts_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(Failure, match=message):
        read(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(prompt_files.MAX_BYTES + 1)

    with pytest.raises(SettingError, match="256 MiB at most"):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize(
    ("engine", "settings", "message"),
    [
        ("vllm", {"batch": {"input": "none.txt"}}, "batch.input: cannot read"),
        ("vllm", {"batch": {"input": "a", "prompts": 1}}, "write either"),
        ("vllm", {"batch": {"prompts": 10**6}}, "more than 50,000,000 tokens"),
        ("llamacpp", {"batch": {"prompts": 1}}, "Use fastdeploy, sglang or vllm."),
        ("vllm", {"task": "embed", "checks": {"prompt": "a", "contains": "b"}}, "near and far"),
        ("vllm", {"checks": {"prompt": "a"}}, "checks[0].contains: this key is required"),
    ],
)
def test_a_batch_or_check_that_cannot_run_is_refused(render, engine, settings, message):
    assert message in render.refusal(engine, CPU, **settings)


def test_outputs_outlive_cut_lines_and_count_only_for_their_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = [Prompt(1, "a", "first"), Prompt(2, "a"), Prompt(4, "b")]
    outputs = Outputs("llm", prompts, ["now", "sibling"])
    one, two, three = outputs.missing
    rows = [(two, "now"), (one, "now"), (three, "before")]
    lines = [json.dumps({"key": key, "recipe": recipe, "text": key}) for key, recipe in rows]

    outputs.add("run-1", "node", "\n".join([lines[0], lines[2][:20], *lines[1:], "[]"]))
    path = outputs.write("run-1", {})

    assert [(row["line"], row.get("id"), row.get("text")) for row in json_lines(path)] == [
        *((1, "first", one), (2, None, two), (4, None, None))
    ]
    for recipe, missing in (("now", [three]), ("sibling", [three]), ("other", [one, two, three])):
        later = Outputs("llm", prompts, [recipe])
        later.adopt_earlier()
        assert (later.missing, later.complete_file) == (missing, None)


@pytest.mark.parametrize(("replicas", "pausing"), [(3, []), (4, ["llm"]), (5, ["a", "llm"])])
def test_a_batch_stops_as_few_services_as_will_do_and_its_own_first(replicas, pausing):
    running = {
        name: {
            "current": "1",
            "manifest": {"cards": [[card]]},
            "replicas": [RUNNING | {"last_exit": None}],
        }
        for card, name in enumerate(["a", "b", "c", "d", "llm"])
    }
    serving = replace(
        spec(engine="vllm", replicas=replicas, batch={"prompts": 1, "stop_service": True}),
        hardware=Hardware("nvidia", cards=8, ids=tuple(range(8)), busy=tuple(range(5))),
        cards=tuple((card,) for card in range(replicas)),
    )

    assert find_room(BatchSpec.of(serving), host(**running))[1] == pausing
