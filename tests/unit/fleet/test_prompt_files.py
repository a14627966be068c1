"""However a file of prompts was saved, it gives the same prompts, or a message with the cause."""

import csv
import gzip
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferfleet.errors import Failure
from inferfleet.fleet.inputs import prompts
from inferfleet.fleet.inputs.prompts import Prompt, read_prompts
from inferfleet.fleet.inputs.samples import read_samples
from inferfleet.probe.loadgen.prompts import as_text

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
LETTERS = "ab ,;\t\"'{}[]\\$%#é漢🦙\u2028\x0c\xa0"
READERS = {
    "batch": lambda path: [prompt.text for prompt in read_prompts(path)],
    "bench": lambda path: [text for text, _ in read_samples(path).samples],
}


def texts(letters):
    return st.lists(st.text(letters, max_size=12).map("Why?{}".format), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def save(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


def read_by_both(path):
    batch, bench = (read(path) for read in READERS.values())
    assert batch == bench
    return batch


@given(texts(LETTERS), ENCODINGS, LINE_ENDS, st.integers(1, 3))
def test_plain_lines_are_taken_as_they_stand(saved, asked, encoding, end, gap):
    assert read_by_both(saved("p.txt", (end * gap).join(asked).encode(encoding))) == asked


@given(
    texts(LETTERS + "\r\n\ufeff"),
    ENCODINGS,
    LINE_ENDS,
    st.sampled_from(["prompt", "Text", "INPUT ", None]),
    st.fixed_dictionaries({"indent": st.sampled_from([None, "\t"]), "ensure_ascii": st.booleans()}),
    st.booleans(),
)
def test_json_is_read_in_any_layout(saved, asked, encoding, end, key, style, is_list):
    rows = [{key: text, "other": None} if key else text for text in asked]
    text = "\n".join(json.dumps(row, **style) for row in ([rows] if is_list else rows))

    assert read_by_both(saved("p.json", text.replace("\n", end).encode(encoding))) == asked


@given(
    texts(LETTERS + "\n"),
    ENCODINGS,
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_gives_its_column_of_prompts(saved, asked, encoding, delimiter, quoting):
    table = io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, quoting=quoting)
    writer.writerows([("ID", "Prompt"), *enumerate(asked), ("", "")])

    assert read_by_both(saved("p.CSV", table.getvalue().encode(encoding))) == asked


@pytest.mark.parametrize(
    ("name", "part"),
    [("p.txt", "Why?\r\n"), ("p.jsonl", '"Why?"'), ("p.csv", "id,prompt\n1,Why?\n")],
)
def test_joined_files_lose_their_marks_and_headers(saved, name, part):
    assert read_by_both(saved(name, part.encode("utf-8-sig") * 2 + b"\x1a")) == ["Why?"] * 2


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ('{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
        ('{"prompt": "a"} {"prompt": "b"}', ["a", "b"]),
        ('{"a": 1} is what?', ['{"a": 1} is what?']),
    ],
)
def test_json_is_known_under_any_name(saved, text, asked):
    assert read_by_both(saved("p.txt", text)) == asked


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "shape"),
    [("p.txt", "Why?\n%s"), ("p.jsonl", '"Why?"\n{"prompt": "%s"}'), ("p.csv", "prompt\n%s")],
)
def test_a_line_that_does_not_end_is_named(saved, monkeypatch, reader, name, shape):
    monkeypatch.setattr("inferfleet.fleet.inputs.samples.MAX_BYTES", 1000)
    monkeypatch.setattr("inferfleet.fleet.inputs.rows._LONGEST_ROW", 100)
    monkeypatch.setattr("inferfleet.fleet.inputs.rows._LONGEST_PROMPT", 400)

    with pytest.raises(Failure, match=f"{name}:2: this is too long for one prompt"):
        READERS[reader](saved(name, shape % ("word " * 1000)))


def test_a_batch_says_that_it_does_not_use_the_lengths_of_rows(saved):
    path = saved("p.csv", "prompt,Output Length\na,5\nb,\n")

    (note,) = prompts.batch_notes(read_prompts(path))

    assert note.startswith("batch.input gives a reply's length in 1 of its rows")
    assert prompts.batch_notes(read_prompts(saved("p.txt", "a"))) == []


def test_a_lone_column_needs_no_header(saved):
    assert read_by_both(saved("p.csv", 'Why?\n"Well, why?"\n')) == ["Why?", "Well, why?"]


def test_a_row_keeps_its_line_its_id_and_its_length(saved):
    path = saved("p.csv", 'id,prompt,Max Tokens\n007,"a\nb",20.0\n\nx,c,\n')

    assert read_prompts(path) == [Prompt(2, "a\nb", "007"), Prompt(5, "c", "x")]
    assert read_samples(path).samples == [("a\nb", 20), ("c", None)]


def test_a_batch_leaves_alone_a_column_that_is_named_like_a_prompt(saved):
    assert read_prompts(saved("p.jsonl", '{"prompt": "a", "Text": "b"}')) == [Prompt(1, "a")]


def test_a_conversation_that_is_left_out_is_told_of(saved):
    rows = [{"messages": [{"role": role, "content": "Why?"}]} for role in ("User", "asker")]

    found = read_samples(saved("p.json", json.dumps(rows)))

    assert found.samples == [("Why?", None)]
    assert found.notes == [
        '1 conversations of p.json have no turn of "user" or "human", and are left out.'
    ]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", gzip.compress(b'"a"', mtime=0), "compressed. Unpack it"),
        ("p.txt", b"a\rb\rcaf\xe9", ":3: this is not UTF-8"),
        ("p.txt", "id\tprompt\n1\ta", ":1: this line looks like a table's header"),
        ("p.txt", "{'prompt': 'a'}", ":1: this line is a Python dict"),
        ("p.yaml", "- a", "not read from YAML"),
        ("p.jsonl", '"a"\n{"prompt": "a", "prompt": "b"}', ':2: duplicate key "prompt"'),
        ("p.jsonl", '{"instruction": "a", "input": "b"}', 'without "instruction"'),
        ("p.json", '["a"]\n["b"]', ":2: more follows the list"),
        ("p.csv", "id,question\n1,a", ":1: the first row must name the columns"),
        ("p.csv", "# Exported today.\nprompt\na", ":2: the first row must name the columns"),
        ("p.csv", "prompt\nWell, why?", ":2: this row has 2 cells"),
        ("p.csv", 'prompt\n"a\nb', ":2: a cell's quotes do not close"),
        ("p.csv", "id,prompt\n1,a\nTotal,", ":3: this row has no prompt"),
    ],
    ids=range(13),
)
def test_what_would_be_misread_is_refused(saved, reader, name, content, message):
    with pytest.raises(Failure, match=message):
        READERS[reader](saved(name, content))


def test_a_batch_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_PROMPTS", 2)

    with pytest.raises(Failure, match="more than 2 prompts"):
        read_prompts(saved("p.txt", "a\nb\nc"))


ROWS = st.recursive(
    st.sampled_from([None, True, 0, 1.5, float("nan"), "", "a", "user", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["prompt", "text", "id", "messages", "role", "content", "max_tokens"]),
            inner,
        )
    ),
    max_leaves=6,
)


@given(ROWS.map(json.dumps) | st.text(LETTERS + "\r\n") | st.binary())
def test_any_file_gives_prompts_that_can_be_sent_or_a_message(saved, content):
    for name in ("p.txt", "p.jsonl", "p.csv"):
        for read in READERS.values():
            with suppress(Failure):
                assert all(as_text(one).strip().encode() for one in read(saved(name, content)))
