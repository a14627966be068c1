"""The rows of a file of prompts: JSON, a table, or plain text with a prompt on each line."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.text import decode, line_at, tidy

T = TypeVar("T")
Row = dict[str, Any]
# Each with the line that it starts on.
Rows = Iterator[tuple[int, Row]]

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TEXT_KEYS = ("prompt", "text", "input")
# Bare names for a reply's length. The first that a row has counts.
LENGTH_KEYS = (
    *("outputtokens", "outputlength", "outputlen", "numoutputtokens", "expectedoutputlen"),
    *("maxcompletiontokens", "maxoutputtokens", "maxnewtokens", "maxtokens"),
)

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
_ROW_START = re.compile(r"[^\s,\ufeff]")
_OPENS_JSON = re.compile(r'\s*(?=\{|\[\s*[{"])')
_OPENS_OBJECT = re.compile(r'(\[\s*)?\{\s*"')
_ENDS_ROW = re.compile(r"[ \t,]*(\n|$|\{)")
_COLUMN_NAME = re.compile(r"(\w[\w-]{0,30}( \w{1,20}){0,2})?", re.ASCII)
_PYTHON_DICT = re.compile(r"\[?\{'\w+': .*\}\]?")
# A row is taken to be cut, and not wrong, if it starts this near to the cut.
_LONGEST_ROW = 4 << 20
_LONGEST_PROMPT = 16 << 20
_TOO_LONG = "this is too long for one prompt. Give each prompt a line of its own."
_AS_JSON = 'write each line as {"prompt": "..."} in a .jsonl file'
# The value of a key that is given twice. It is a fault only if that key is read.
_TWICE = object()


def read_rows(path: Path, advice: str, max_bytes: int) -> tuple[Rows, bool]:
    """The rows in the first `max_bytes` of a file, and whether the file is longer than that.

    Raises OSError. The rows raise Failure as they are read; `advice` says how to write one in JSON.
    """
    with path.open("rb") as file:
        raw, is_cut = file.read(max_bytes), bool(file.read(1))
    return _parse(path, raw, advice, is_cut), is_cut


def _parse(path: Path, raw: bytes, advice: str, is_cut: bool) -> Rows:
    text = tidy(decode(raw, path, is_cut))
    del raw  # It may be hundreds of megabytes.
    if path.suffix.lower() in JSON_SUFFIXES or opens_with_json(text):
        yield from json_rows(path, text, advice, is_cut)
    else:
        yield from text_rows(path, text, is_cut)


def converted(path: Path, rows: Rows, convert: Callable[[int, Row], T]) -> Iterator[T]:
    """Puts the file and the line on the ValueError of a row."""
    for line, row in rows:
        try:
            yield convert(line, row)
        except ValueError as error:
            raise Failure(f"{path}:{line}: {error}") from None


def respelled(row: Row) -> Row:
    """The row with its keys as bare names, and without its null values."""
    return _row((bare_name(key), value) for key, value in row.items() if value is not None)


def values_of(row: Row, *keys: str) -> list[Any]:
    """The values that the row has for `keys`, in that order."""
    for key in keys:
        if row.get(key) is _TWICE:
            raise ValueError(f'duplicate key "{key}". Keep one.')
    return [row[key] for key in keys if row.get(key) is not None]


def text_of(row: Row, complaint: str) -> str:
    texts = values_of(row, *TEXT_KEYS)
    if row.get("instruction") and row.get("input") is not None:
        raise ValueError('"input" would be sent without "instruction". Join them under "prompt".')
    if len(texts) != 1 or not isinstance(texts[0], str):
        raise ValueError(complaint)
    if len(texts[0]) > _LONGEST_PROMPT:
        raise ValueError(_TOO_LONG)
    if not texts[0].strip():
        raise ValueError("the prompt is empty. Remove the line.")
    return texts[0]


def opens_with_json(text: str) -> int | None:
    """The line on which an object or a list starts, unless it only begins a line of prose."""
    if not (opening := _OPENS_JSON.match(text)):
        return None
    try:
        _, end = json.JSONDecoder().raw_decode(text, opening.end())
    except (ValueError, RecursionError):
        is_json = _OPENS_OBJECT.match(text, opening.end())
    else:
        is_json = _ENDS_ROW.match(text, end)
    return line_at(text, opening.end()) if is_json else None


def json_rows(path: Path, text: str, advice: str, is_cut: bool = False) -> Rows:
    """JSON values, one after another or in one list. A string stands for {"prompt": string}."""
    decoder, opening = json.JSONDecoder(object_pairs_hook=_row), re.match(r"\s*\[", text)
    end, start, line = opening.end() if opening else 0, 0, 1
    while (position := _next_row(text, end)) < len(text):
        start, line = position, line + text.count("\n", start, position)
        if opening and text[start] == "]":
            if (rest := _next_row(text, start + 1)) < len(text):
                raise Failure(f"{path}:{line_at(text, rest)}: more follows the list. {advice}")
            return
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if is_cut and hasattr(error, "msg") and len(text) - start < _LONGEST_ROW:
                return
            if is_cut and getattr(error, "msg", "").startswith("Unterminated"):
                raise Failure(f"{path}:{line}: {_TOO_LONG}") from None
            cause = getattr(error, "msg", "too deep or too large")
            raise Failure(f"{path}:{line}: not JSON ({cause}). {advice}") from None
        if not isinstance(row, str | dict):
            raise Failure(f"{path}:{line}: expected an object. {advice}")
        yield line, {"prompt": row} if isinstance(row, str) else row
    if opening and not is_cut:
        raise Failure(f"{path}: the list does not end. Was the file cut short?")


def text_rows(path: Path, text: str, is_cut: bool = False) -> Rows:
    """The rows of a table or of plain lines, by the file's extension."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise Failure(f"{path}: prompts are not read from YAML. Instead, {_AS_JSON}.")
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    every = list(enumerate(text.split("\n"), start=1))
    if overlong := next((n for n, line in every if len(line) > _LONGEST_PROMPT), None):
        raise Failure(f"{path}:{overlong}: {_TOO_LONG}")
    if is_cut:
        text = text.removesuffix(every.pop()[1])
    lines = [(n, line) for n, line in every if line.strip()]
    number, first = lines[0] if lines else (1, "")
    if suffix in _DELIMITERS:
        delimiters = _DELIMITERS[suffix]
        delimiter = next((d for d in delimiters if _names_a_prompt(first.split(d))), delimiters[0])
        return _table_rows(path, _records(path, text, delimiter, is_cut))
    if _could_be_header(first) and _names_a_prompt(re.split("[,;\t]", first)):
        message = f"this line looks like a table's header. Name the file .csv, or {_AS_JSON}."
        raise Failure(f"{path}:{number}: {message}")
    if _PYTHON_DICT.fullmatch(first):
        raise Failure(f"{path}:{number}: this line is a Python dict. Instead, {_AS_JSON}.")
    return ((number, {"prompt": line}) for number, line in lines)


@lru_cache(maxsize=256)
def bare_name(key: str) -> str:
    """What `Max Tokens`, `maxTokens` and `max_tokens` have in common."""
    return re.sub(r"[\s_-]", "", key).lower()


def _row(pairs: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        row[key] = _TWICE if key in row and row[key] != value else value
    return row


def _next_row(text: str, position: int) -> int:
    start = _ROW_START.search(text, position)
    return start.start() if start else len(text)


def _names_a_prompt(cells: Iterable[str]) -> bool:
    return any(bare_name(cell).strip('"') in TEXT_KEYS for cell in cells)


def _could_be_header(line: str) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip(' "')) for cell in re.split("[,;\t]", line))


def _table_rows(path: Path, records: Iterable[tuple[int, list[str]]]) -> Rows:
    """A lone column needs no header, unless its first cell could be one."""
    header: list[str] = []
    for index, (line, cells) in enumerate(records):
        if index == 0 and _names_a_prompt(cells):
            header = cells
        # Joined files each have the header.
        if cells == header:
            continue
        is_unclear = _could_be_header(cells[0]) if index == 0 else _names_a_prompt(cells)
        if not header and (len(cells) > 1 or is_unclear):
            raise Failure(
                f'{path}:{line}: the first row must name the columns, one of them "prompt". '
                "If every line is a prompt just as it stands, name the file .txt."
            )
        if header and len(cells) != len(header):
            raise Failure(
                f"{path}:{line}: this row has {len(cells)} cells, and the header {len(header)}. "
                "Give it as many, with each prompt in quotes."
            )
        named = zip(map(bare_name, header or ["prompt"]), cells, strict=True)
        row = _row((name, cell) for name, cell in named if cell.strip())
        if row.keys().isdisjoint(TEXT_KEYS):
            raise Failure(f"{path}:{line}: this row has no prompt. Fill it in, or remove the row.")
        yield line, row


def _records(
    path: Path, text: str, delimiter: str, is_cut: bool
) -> Iterator[tuple[int, list[str]]]:
    """The table's records that are not blank, each with its line."""
    # The csv module's own limit is shorter than a long prompt.
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = (line[0] for line in re.finditer(".*\n|.+", text))
    is_spaced = f"{delimiter} " in text.lstrip().partition("\n")[0]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        if not is_cut or next(lines, None):
            raise Failure(
                f"{path}:{line}: a cell's quotes do not close at its end. "
                'Put the whole cell in quotes, and write each " inside it as "".'
            ) from None
