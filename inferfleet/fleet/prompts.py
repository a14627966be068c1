"""Reads a file of prompts: JSON Lines, or plain text with a prompt on each line."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.document import decode
from inferfleet.fleet.spec import MAX_PROMPTS

MAX_BYTES = 256 << 20

_JSON_LINES = (".json", ".jsonl", ".ndjson")
_TEXT_KEYS = ("prompt", "text", "input")


@dataclass(frozen=True, slots=True)
class Prompt:
    line: int
    text: str
    # The user's own name for it, which comes back beside the output.
    id: str | int | None = None


def read_prompts(path: Path) -> list[Prompt]:
    text = decode(_read(path), path)
    # Not splitlines(), which also cuts at characters that a prompt may hold.
    numbered = enumerate(re.split(r"\r\n|\n|\r", text), start=1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    if not 0 < len(lines) <= MAX_PROMPTS:
        raise Failure(f"{path}: it holds {len(lines):,} prompts. Give it 1 to {MAX_PROMPTS:,}.")
    is_json = path.suffix.lower() in _JSON_LINES
    if not is_json and _is_json_object(lines[0][1]):
        raise Failure(
            f"{path}:{lines[0][0]}: this line is JSON, in a file that is read as plain text. "
            'Name the file .jsonl, and write each line as {"prompt": "..."}.'
        )
    prompts = []
    for number, line in lines:
        try:
            prompts.append(_checked(_from_json(number, line) if is_json else Prompt(number, line)))
        except ValueError as error:
            raise Failure(f"{path}:{number}: {error}") from None
    return prompts


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = b"" if path.stat().st_size > MAX_BYTES else file.read(MAX_BYTES + 1)
        if max(len(raw), path.stat().st_size) <= MAX_BYTES:
            return raw
        problem = f"{path} may hold {MAX_BYTES >> 20} MiB at most. Split it."
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}. Paths start at the fleet file."
    raise SettingError(problem, "batch", "input")


def _is_json_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def _from_json(number: int, line: str) -> Prompt:
    advice = 'Write each prompt on a line of its own, as {"prompt": "..."}.'
    try:
        row: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({getattr(error, 'msg', 'too large')}). {advice}") from None
    row = {"prompt": row} if isinstance(row, str) else row
    texts = [row[key] for key in _TEXT_KEYS if key in row] if isinstance(row, dict) else []
    if len(texts) != 1 or not isinstance(texts[0], str):
        raise ValueError(f'expected text under just one of "prompt", "text" and "input". {advice}')
    if not isinstance(row.get("id"), str | int | None):
        raise ValueError('"id" must be text or a whole number.')
    return Prompt(number, texts[0], row.get("id"))


def _checked(prompt: Prompt) -> Prompt:
    if not prompt.text.strip():
        raise ValueError("the prompt is empty. Remove the line.")
    if re.search("[\0\ud800-\udfff]", f"{prompt.text}{prompt.id}"):
        raise ValueError("this holds a NUL or half a character. Save the file as UTF-8 text.")
    return prompt
