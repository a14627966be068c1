"""Reads a benchmark's prompts: texts or conversations, each with its reply's length."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from inferfleet.errors import Failure
from inferfleet.fleet.inputs import rows
from inferfleet.probe.loadgen.prompts import Messages, Sample, as_text

# Only the start of a longer file is read. The usual ShareGPT file is ten times this.
MAX_BYTES = 64 << 20
MAX_SAMPLES = 10_000

_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")}
_SHAPES = 'Write {"prompt": "..."}, {"messages": [...]} or ShareGPT\'s {"conversations": [...]}.'
_OF_TOOLS = ("name", "tool_calls", "tool_call_id")
# Fields of a row that would change the work, by their bare names.
_UNSENT = {
    rows.bare_name(name): name
    for name in (
        *("system", "instructions", "history", "tools", "response_format", "image", "images"),
        *("temperature", "top_p", "top_k", "n", "stop", "min_tokens", "reasoning_effort"),
        "chat_template_kwargs",
    )
}


@dataclass(frozen=True)
class Samples:
    name: str
    samples: list[Sample]
    # Prompts that were left out for their length.
    too_long: int
    # Conversations that were left out for want of a question.
    unasked: int = 0
    # What else of the file is not sent as it stands.
    omissions: tuple[str, ...] = ()

    @property
    def identity(self) -> dict[str, Any]:
        """For the results, which do not hold the prompts themselves."""
        digest = hashlib.sha256(json.dumps(self.samples).encode()).hexdigest()[:16]
        return {"file": self.name, "count": len(self.samples), "digest": digest}

    @property
    def notes(self) -> list[str]:
        counts = {
            f"prompts of {self.name} look longer than the input tokens allow": self.too_long,
            f'conversations of {self.name} have no turn of "user" or "human"': self.unasked,
        }
        left_out = [f"{n:,} {what}, and are left out." for what, n in counts.items() if n]
        return [*left_out, *(f"{self.name}: {omission}" for omission in self.omissions)]

    @property
    def histories(self) -> int:
        return sum(not isinstance(prompt, str) for prompt, _ in self.samples)

    def as_sent(self, chat: bool, output_tokens: int) -> Self:
        """The samples as a load sends them, given its route and its longest reply."""
        samples, omissions = self.samples, list(self.omissions)
        if self.histories and not chat:
            samples = [(as_text(prompt), tokens) for prompt, tokens in samples]
            omissions.append(
                f"in {self.histories:,} of its rows, the messages are joined into one text without "
                "roles, as the chat route is not used. If the server has one, set the api to chat."
            )
        if longer := [tokens for _, tokens in samples if tokens and tokens > output_tokens > 0]:
            omissions.append(
                f"in {len(longer):,} of its rows, the reply is cut to {output_tokens:,} tokens. "
                f"To use every length, raise the output tokens to {max(longer):,}."
            )
        return replace(self, samples=samples, omissions=tuple(omissions))


def read_samples(path: Path, longest: int | None = None) -> Samples:
    """Raises OSError if the file cannot be read. `longest` is in tokens."""
    found, is_cut = rows.read_rows(path, _SHAPES, MAX_BYTES)
    reader = _Reader()
    read: list[Sample] = []
    unasked = 0
    for sample in rows.converted(path, found, lambda _, row: reader.sample(row)):
        if sample:
            read.append(sample)
        else:
            unasked += 1
        if len(read) == MAX_SAMPLES:
            is_cut = is_cut or _has_more(found)
            break
    kept = [one for one in read if not longest or rough_tokens(as_text(one[0])) <= longest]
    if not kept:
        advice = f"of {longest:,} tokens or fewer. Raise the input tokens" if read else "in it"
        raise Failure(f"{path}: there is no prompt {advice}.")
    omissions = tuple(reader.omissions())
    if is_cut:
        omissions = (f"only its first {len(read):,} prompts are read.", *omissions)
    return Samples(path.name, kept, len(read) - len(kept), unasked, omissions)


def rough_tokens(text: str) -> int:
    """With no tokenizer at hand: four ASCII characters to a token, and one of any other."""
    plain = len(text.encode("ascii", errors="ignore"))
    return max(1, plain // 4 + len(text) - plain)


def _has_more(found: rows.Rows) -> bool:
    try:
        return next(found, None) is not None
    except Failure:
        return True


@dataclass
class _Reader:
    """Makes a sample of each row, and keeps count of what it leaves out."""

    shortened: int = 0
    unsent: set[str] = field(default_factory=set)

    def omissions(self) -> Iterator[str]:
        if self.shortened:
            yield (
                f"in {self.shortened:,} of its rows, only the first question is sent. To send a "
                'whole history, write it as {"messages": [...]}.'
            )
        if self.unsent:
            yield f"these fields of its rows are not sent: {', '.join(sorted(self.unsent))}."

    def sample(self, row: rows.Row) -> Sample | None:
        row = rows.respelled(row)
        if "customid" in row and isinstance(body := _first(row, "body"), dict):
            # A request of OpenAI's batch API.
            row = rows.respelled(body)
        self.unsent |= {name for key, name in _UNSENT.items() if row.get(key) not in (None, "", [])}
        tokens = _length(row)
        if isinstance(turns := _first(row, "conversations", "conversation"), list):
            return self._first_exchange(list(map(_message, turns)), tokens)
        if isinstance(turns := _first(row, "messages"), list):
            return _history(list(map(_message, turns)), tokens)
        if isinstance(turns := _first(row, "turns"), list) and not _first(row, *rows.TEXT_KEYS):
            return self._first_exchange(list(map(_question, turns)), _own_length(turns) or tokens)
        return _whole(rows.text_of(row, f"expected one prompt. {_SHAPES}")), tokens

    def _first_exchange(self, said: Messages, tokens: int | None) -> Sample | None:
        """The first question, after the system's text. ShareGPT has conversations without any."""
        if not (asked := _indexes_of(said, "user")):
            return None
        self.shortened += len(asked) > 1
        system = [one for one in said[: asked[0]] if one["role"] == "system"]
        return as_text([*system, said[asked[0]]]), tokens or _reply_length(said, asked[0])


def _history(said: Messages, tokens: int | None) -> Sample | None:
    """All up to the last question, or to the last result of a tool."""
    if not _indexes_of(said, "user"):
        return None
    last = _indexes_of(said, "user", "tool")[-1]
    return said[: last + 1] if last else said[0]["content"], tokens or _reply_length(said, last)


def _indexes_of(said: Messages, *roles: str) -> list[int]:
    return [n for n, one in enumerate(said) if one["role"] in roles and one["content"].strip()]


def _reply_length(said: Messages, asked: int) -> int | None:
    replies = [one["content"] for one in said[asked + 1 : asked + 2] if one["role"] == "assistant"]
    return next(map(rough_tokens, replies), None)


def _length(row: rows.Row) -> int | None:
    length = _first(row, *rows.LENGTH_KEYS)
    if length is not None and not re.fullmatch(r"[1-9]\d{0,6}(\.0)?", str(length).strip()):
        raise ValueError(
            "a reply's length must be a whole number of tokens from 1, in digits alone."
        )
    return None if length is None else int(float(length))


def _own_length(turns: list[Any]) -> int | None:
    """aiperf writes the reply's length in each turn."""
    return _length(rows.respelled(turns[0])) if turns and isinstance(turns[0], dict) else None


def _first(row: rows.Row, *keys: str) -> Any:
    return next(iter(rows.values_of(row, *keys)), None)


def _question(turn: Any) -> dict[str, Any]:
    """MT-Bench's turns are the user's alone, and name no role."""
    return _message(turn if isinstance(turn, dict) else {"content": turn}, usual_role="user")


def _message(turn: Any, usual_role: str | None = None) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise ValueError('write each turn as {"from", "value"} or {"role", "content"}.')
    turn = rows.respelled(turn)
    role = str(_first(turn, "from", "role") or usual_role).strip().lower()
    text = _first(turn, "value", "content", "text") or ""
    if isinstance(text, list) and all(isinstance(p, dict) and "text" in p for p in text):
        text = "".join(str(_first(part, "text") or "") for part in text)
    if not isinstance(text, str):
        raise ValueError("a turn holds something other than text, which cannot be sent.")
    more = {key: value for key in _OF_TOOLS if (value := _first(turn, rows.bare_name(key)))}
    try:
        json.dumps(more)
    except TypeError:
        raise ValueError("a tool's call has a duplicate key. Keep one.") from None
    return {"role": _ROLES.get(role, role), "content": _whole(text), **more}


def _whole(text: str) -> str:
    """Scraped chats hold halves of characters, which some servers refuse."""
    return text.encode(errors="replace").decode()
