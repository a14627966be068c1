"""Reads a benchmark's prompts: JSON Lines, a ShareGPT file, or plain text with one on each line."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet.document import decode

# Only the start of a longer file is read. The usual ShareGPT file is ten times this.
MAX_BYTES = 64 << 20
MAX_SAMPLES = 10_000

_TEXT_KEYS = ("prompt", "text", "input")
_LENGTH_KEYS = ("output_tokens", "max_tokens")
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
_SHAPES = 'Write {"prompt": "..."}, {"messages": [...]} or ShareGPT\'s {"conversations": [...]}.'
_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")

# A prompt, and the length of its reply where the file tells it.
Sample = tuple[str, int | None]


@dataclass(frozen=True)
class Samples:
    name: str
    samples: list[Sample]
    # Those that were left out for their length.
    too_long: int

    @property
    def identity(self) -> dict[str, Any]:
        """For the results, which do not hold the prompts themselves."""
        digest = hashlib.sha256(json.dumps(self.samples).encode()).hexdigest()[:16]
        return {"file": self.name, "count": len(self.samples), "digest": digest}

    @property
    def notes(self) -> list[str]:
        text = f"{self.too_long:,} prompts of {self.name} look longer than the input tokens"
        return [f"{text} allow, and are left out."] * bool(self.too_long)


def read_samples(path: Path, longest: int | None = None) -> Samples:
    """Raises OSError if the file cannot be read. `longest` is in tokens."""
    text, is_cut = _start_of(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _OPENS_JSON.match(text)
    found = _from_json(path, text, is_cut) if is_json else _from_lines(path, text, is_cut)
    read = list(islice(found, MAX_SAMPLES))
    kept = [sample for sample in read if not longest or rough_tokens(sample[0]) <= longest]
    if not kept:
        advice = f"of {longest:,} tokens or fewer. Raise the input tokens" if read else "in it"
        raise Failure(f"{path}: there is no prompt {advice}.")
    return Samples(path.name, kept, len(read) - len(kept))


def rough_tokens(text: str) -> int:
    """With no tokenizer at hand: four ASCII characters to a token, and one of any other."""
    plain = len(text.encode("ascii", errors="ignore"))
    return max(1, plain // 4 + len(text) - plain)


def _start_of(path: Path) -> tuple[str, bool]:
    with path.open("rb") as file:
        raw, is_cut = file.read(MAX_BYTES), bool(file.read(1))
    # The cut may have fallen inside a character.
    for spare in (1, 2, 3) if is_cut else ():
        with suppress(Failure):
            return re.sub(r"\r\n?", "\n", decode(raw[:-spare], path)), is_cut
    return re.sub(r"\r\n?", "\n", decode(raw, path)), is_cut


def _from_lines(path: Path, text: str, is_cut: bool) -> Iterator[Sample]:
    if "\0" in text:
        raise Failure(f"{path}: this is not text. Save the prompts as UTF-8, one on each line.")
    lines = text.split("\n")
    return ((line, None) for line in lines[: len(lines) - is_cut] if line.strip())


def _from_json(path: Path, text: str, is_cut: bool) -> Iterator[Sample]:
    """Row by row, whether they are in one list or on a line each."""
    decoder, opening = json.JSONDecoder(), re.match(r"\s*\[", text)
    position = opening.end() if opening else 0
    while (position := _past(_BETWEEN_ROWS, text, position)) < len(text):
        if opening and text[position] == "]" and not text[position + 1 :].strip():
            return
        try:
            row, end = decoder.raw_decode(text, position)
            if sample := _sample(row):
                yield sample
        except (ValueError, RecursionError) as error:
            is_syntax = isinstance(error, json.JSONDecodeError)
            if is_syntax and is_cut and len(text) - position < MAX_BYTES // 16:
                return
            cause = f"not JSON ({getattr(error, 'msg', 'too deep')}). {_SHAPES}"
            is_ours = type(error) is ValueError
            line = text.count("\n", 0, position) + 1
            raise Failure(f"{path}:{line}: {error if is_ours else cause}") from None
        position = end
    if opening and not is_cut:
        raise Failure(f"{path}: the list does not end. Was the file cut short?")


def _past(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _sample(row: Any) -> Sample | None:
    row = {"prompt": row} if isinstance(row, str) else row
    if not isinstance(row, dict):
        raise ValueError(f"expected an object. {_SHAPES}")
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    length = next((row[key] for key in _LENGTH_KEYS if key in row), None)
    if length is not None and not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", str(length).strip()):
        raise ValueError("a reply's length must be a whole number of tokens, from 1.")
    tokens = None if length is None else int(float(length))
    turns = row.get("conversations", row.get("conversation", row.get("messages")))
    if isinstance(turns, list):
        return _first_exchange(turns, tokens)
    texts = [row[key] for key in _TEXT_KEYS if key in row]
    if len(texts) != 1 or not isinstance(texts[0], str):
        raise ValueError(f"expected one prompt. {_SHAPES}")
    if not texts[0].strip():
        raise ValueError("the prompt is empty. Remove the line.")
    return _whole(texts[0]), tokens


def _first_exchange(turns: list[Any], tokens: int | None) -> Sample | None:
    """The first question, after the system's text. ShareGPT has conversations without any."""
    said = list(map(_turn, turns))
    asked = next(
        (n for n, (role, text) in enumerate(said) if role == "user" and text.strip()), None
    )
    if asked is None:
        return None
    texts = [text for role, text in said[:asked] if role == "system"] + [said[asked][1]]
    replies = [text for role, text in said[asked + 1 : asked + 2] if role == "assistant"]
    return _whole("\n\n".join(texts)), tokens or next(map(rough_tokens, replies), None)


def _turn(turn: Any) -> tuple[str, str]:
    if not isinstance(turn, dict):
        raise ValueError('write each turn as {"from", "value"} or {"role", "content"}.')
    role = str(turn.get("from", turn.get("role"))).lower()
    text = turn.get("value", turn.get("content")) or ""
    if isinstance(text, list) and all(isinstance(p, dict) and "text" in p for p in text):
        text = "".join(str(part["text"]) for part in text)
    if not isinstance(text, str):
        raise ValueError("a turn holds something other than text, which cannot be sent.")
    return _ROLES.get(role, role), text


def _whole(text: str) -> str:
    """Scraped chats hold halves of characters, which some servers refuse."""
    return text.encode(errors="replace").decode()
