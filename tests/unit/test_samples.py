"""The user's own prompts, in the forms in which people have them."""

import json

import pytest

from inferfleet.errors import Failure
from inferfleet.fleet import samples
from inferfleet.fleet.samples import read_samples

PROMPTS = ["Où est le café ?", "two\u2028lines 🦙"]
ROWS = [json.dumps({"prompt": text}, ensure_ascii=False) for text in PROMPTS]


def chat(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="p.jsonl", encoding="utf-8", longest=None):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_samples(tmp_path / name, longest)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", "\n".join(ROWS)),
        ("p.txt", "\r\n\r\n".join([*ROWS, ""])),
        ("p.JSON", json.dumps([{"Prompt": text} for text in PROMPTS], indent=2)),
        ("p.json", json.dumps(PROMPTS)),
        ("p.json", json.dumps([chat(("human", text)) for text in PROMPTS])),
        ("p.json", json.dumps([{"messages": [{"role": "user", "content": p}]} for p in PROMPTS])),
        ("p.txt", "\r\n".join(PROMPTS)),
    ],
    ids=range(7),
)
def test_every_form_gives_the_same_prompts(read, name, text, encoding):
    assert read(text, name, encoding).samples == [(prompt, None) for prompt in PROMPTS]


def test_sharegpt_gives_the_first_question_and_the_length_of_its_answer(read):
    rows = [chat(), chat(("gpt", "hi"), ("human", "why?"), ("gpt", "x" * 40), ("human", "and?"))]

    found = read(json.dumps([*rows, chat(("human", "long " * 50))]), longest=20)

    assert (found.samples, found.too_long) == ([("why?", 10)], 1)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f'{ROWS[0]}\n\n{{"prompt": "a', "p.jsonl:3: not JSON"),
        ('{"question": "a"}', "p.jsonl:1: expected one prompt"),
        ('{"prompt": "a", "max_tokens": 0}', "p.jsonl:1: a reply's length"),
        (f"[{ROWS[0]},", "the list does not end"),
        ('{"a":' * 100_000, "too deep"),
        ("", "there is no prompt in it"),
    ],
    ids=range(6),
)
def test_a_fault_is_named_with_its_line(read, text, complaint):
    with pytest.raises(Failure, match=complaint):
        read(text)


@pytest.mark.parametrize("limit", range(1000, 1060, 7))
def test_of_a_huge_file_only_the_start_is_read(read, monkeypatch, limit):
    monkeypatch.setattr(samples, "MAX_BYTES", limit)

    found = read(f"[{','.join(ROWS * 100)}]").samples

    assert 25 < len(found) < 40
    assert {text for text, _ in found} == set(PROMPTS)
