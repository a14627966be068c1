"""Reads a batch's prompts, each with its line and its id."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.inputs import rows
from inferfleet.fleet.schema.workloads import MAX_PROMPTS

MAX_BYTES = 256 << 20

_ADVICE = 'Write each prompt on a line of its own, as {"prompt": "..."}.'
_NO_TEXT = f'expected text under just one of "prompt", "text" and "input". {_ADVICE}'
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Prompt:
    line: int
    text: str
    # The user's own name for it, which comes back beside the output.
    id: str | int | None = None
    # Whether its row gives a reply's length, which a batch does not use.
    has_length: bool = field(default=False, compare=False)


def read_prompts(path: Path) -> list[Prompt]:
    prompts = list(islice(rows.converted(path, _all_rows(path), _prompt), MAX_PROMPTS + 1))
    if not 0 < len(prompts) <= MAX_PROMPTS:
        count = f"more than {MAX_PROMPTS:,}" if prompts else "0"
        raise Failure(f"{path}: it holds {count} prompts. Give it 1 to {MAX_PROMPTS:,}.")
    return prompts


def batch_notes(prompts: Sequence[Prompt]) -> list[str]:
    count = sum(prompt.has_length for prompt in prompts)
    note = (
        f"batch.input gives a reply's length in {count:,} of its rows, and a batch does not use "
        "those. workload.output_tokens is the longest reply for every prompt."
    )
    return [note] if count else []


def _all_rows(path: Path) -> rows.Rows:
    try:
        if path.stat().st_size <= MAX_BYTES:
            found, is_cut = rows.read_rows(path, _ADVICE, MAX_BYTES)
            # A pipe has no size until it is read.
            if not is_cut:
                return found
        problem = f"{path} may hold {MAX_BYTES >> 20} MiB at most. Split it."
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}. Paths start at the fleet file."
    raise SettingError(problem, "batch", "input")


def _prompt(line: int, row: rows.Row) -> Prompt:
    # Beside a plain "prompt", keys such as "Text" and "ID" are the user's own columns.
    if row.keys().isdisjoint(rows.TEXT_KEYS):
        row = rows.respelled(row)
    text, ids = rows.text_of(row, _NO_TEXT), rows.values_of(row, "id")
    has_length = any(rows.bare_name(key) in rows.LENGTH_KEYS and row[key] for key in row)
    prompt = Prompt(line, text, ids[0] if ids else None, has_length)
    if not isinstance(prompt.id, str | int | None):
        raise ValueError('"id" must be text or a whole number.')
    if _UNSENDABLE.search(f"{prompt.text}{prompt.id}"):
        raise ValueError("this holds a NUL or half a character. Save the file as UTF-8 text.")
    return prompt
