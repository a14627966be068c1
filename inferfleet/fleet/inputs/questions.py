"""Reads `quality.questions`: a check on each line, or in each row of a table."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.inputs import rows
from inferfleet.fleet.load import describe_fault
from inferfleet.fleet.schema.quality import Check

MAX_BYTES = 16 << 20
MAX_QUESTIONS = 10_000

_ADVICE = 'Write each question on a line of its own, as {"prompt": "...", "contains": "..."}.'
_KEYS = {rows.bare_name(key): key for key in Check.model_fields}
_KEYS |= dict.fromkeys(rows.TEXT_KEYS, "prompt")
# In a table's cell, these are JSON.
_STRUCTURED = ("messages", "tools", "json_schema", "request")
# A row's own name, which is not sent.
_LABELS = ("id", "name")
_EXPECTED = ("answer", "expected", "target", "output")


@dataclass(frozen=True)
class Question:
    line: int
    check: Check


def read_questions(path: Path, task: str) -> list[Question]:
    try:
        found, is_cut = rows.read_rows(path, _ADVICE, MAX_BYTES)
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}. Paths start at the fleet file."
        raise SettingError(message, "quality", "questions") from None
    if is_cut:
        raise Failure(f"{path}: it may hold {MAX_BYTES >> 20} MiB at most. Shorten it.")
    read = rows.converted(path, found, partial(_question, path.parent, task))
    if not 0 < len(questions := list(islice(read, MAX_QUESTIONS + 1))) <= MAX_QUESTIONS:
        count = f"more than {MAX_QUESTIONS:,}" if questions else "0"
        raise Failure(f"{path}: it holds {count} questions. Give it 1 to {MAX_QUESTIONS:,}.")
    return questions


def _question(folder: Path, task: str, line: int, row: rows.Row) -> Question:
    row, settings = rows.respelled(row), dict[str, Any]()
    for name in (name for name in row if name not in _LABELS):
        if name in _EXPECTED:
            raise ValueError(
                f'"{name}" does not say how to compare. Rename it to contains or matches.'
            )
        if (key := _KEYS.get(name, name)) in settings:
            raise ValueError(f"two keys give the {key}. Keep one.")
        settings[key] = _value(key, *rows.values_of(row, name))
    try:
        check = Check.model_validate(settings, context={"folder": folder})
        check.require_task(task)
    except ValidationError as error:
        keys, text = describe_fault(error.errors()[0])
        raise ValueError(f"{'.'.join(map(str, keys))}: {text}") from None
    except SettingError as error:
        raise ValueError(f"{error.keys[0]}: {error}") from None
    return Question(line, check)


def _value(key: str, value: Any) -> Any:
    try:
        if key in _STRUCTURED and isinstance(value, str):
            return json.loads(value)
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{key}: this is not JSON, or it has a key twice. Correct it.") from None
    # An answer such as 42 may have no quotes.
    return text if key == "contains" and isinstance(value, int | float) else value
