"""The user's own prompts, in the forms in which people have them."""

import json

import pytest

from inferfleet.errors import Failure
from inferfleet.fleet.inputs import samples
from inferfleet.fleet.inputs.samples import read_samples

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

    found = read(f"[{','.join(ROWS * 100)}]")

    assert 25 < len(found.samples) < 40
    assert {text for text, _ in found.samples} == set(PROMPTS)
    assert found.notes == [f"p.jsonl: only its first {len(found.samples)} prompts are read."]


@pytest.mark.parametrize(("count", "notes"), [(2, []), (3, ["only its first 2 prompts are read."])])
def test_prompts_past_the_most_are_told_of(read, monkeypatch, count, notes):
    monkeypatch.setattr(samples, "MAX_SAMPLES", 2)

    assert list(read('"a"\n' * count).omissions) == notes


def messages(*turns):
    return [{"role": role, "content": text} for role, text in turns]


HISTORY = messages(("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?"))
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function"}]}
TOOL_USE = [*HISTORY, CALL, {"role": "tool", "content": "42", "tool_call_id": "1"}]
FIRST_ONLY = "in 1 of its rows, only the first question is sent"


@pytest.mark.parametrize(
    ("row", "sample", "omission"),
    [
        ({"text": "a", "output_length": 5}, ("a", 5), None),
        ({"prompt": "a", "output_len": 5}, ("a", 5), None),
        ({"prompt": "a", "max_new_tokens": "5"}, ("a", 5), None),
        ({"prompt": "a", "maxOutputTokens": 5}, ("a", 5), None),
        ({"prompt": "a", "max_tokens": 9, "max_completion_tokens": 5}, ("a", 5), None),
        ({"messages": HISTORY}, (HISTORY, None), None),
        ({"messages": HISTORY + messages(("assistant", "x" * 40))}, (HISTORY, 10), None),
        ({"messages": TOOL_USE, "tools": [{}]}, (TOOL_USE, None), "are not sent: tools."),
        ({"question_id": 1, "turns": ["a", "b"]}, ("a", None), FIRST_ONLY),
        ({"turns": [{"content": "a"}]}, ("a", None), None),
        ({"turns": [{"text": "a", "output_length": 5}, {"text": "b"}]}, ("a", 5), FIRST_ONLY),
        (chat(("system", "a"), ("human", "b"), ("human", "c")), ("a\n\nb", None), FIRST_ONLY),
        ({"custom_id": "1", "body": {"messages": HISTORY, "max_tokens": 5}}, (HISTORY, 5), None),
        ({"custom_id": "1", "body": {"input": "a", "n": 2}}, ("a", None), "are not sent: n."),
    ],
    ids=range(14),
)
def test_a_row_is_used_whole_or_what_is_left_out_is_told(read, row, sample, omission):
    found = read(json.dumps(row))

    assert found.samples == [sample]
    assert [omission in note for note in found.notes] == [True] * bool(omission)


def test_the_whole_history_counts_in_a_prompts_length(read):
    rows = [{"messages": messages(("user", "long " * 50)) + HISTORY}, {"messages": HISTORY}]

    found = read(json.dumps(rows), longest=20)

    assert (found.samples, found.too_long) == ([(HISTORY, None)], 1)


def test_a_load_tells_of_lengths_that_it_cuts_and_roles_that_it_drops(read):
    found = read(json.dumps({"messages": HISTORY, "max_tokens": 500}))

    joined, cut = (sent := found.as_sent(chat=False, output_tokens=64)).notes

    assert sent.samples == [("Be brief.\n\nHi\n\nYes?\n\nWhy?", 500)]
    assert "the messages are joined into one text" in joined
    assert cut.endswith("cut to 64 tokens. To use every length, raise the output tokens to 500.")
    assert found.as_sent(chat=True, output_tokens=500) == found
