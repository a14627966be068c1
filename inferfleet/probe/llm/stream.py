"""Reads a streamed reply, OpenAI's or TGI's: its text, its token counts and when output arrived."""

from __future__ import annotations

import json
import math
import re
from collections import deque
from json.encoder import encode_basestring_ascii
from typing import Any

from inferfleet.probe.llm.responses import HttpError

MAX_ERROR = 2000
# An error's type may follow a whole traceback.
MAX_ERROR_BODY = 64 << 10
MAX_LINE = 4 << 20
NO_TOKENS = "the reply holds no tokens"
RUNAWAY = "the reply runs far past the tokens that were asked for"
# How many of a reply's last chunks are kept, to see whether they are language.
ENDING_CHUNKS = 64
_CUT_SHORT = ("abort", "error", "recover_stop")
_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"([^"\\]+)"')
_PLAIN = rb'[^"\\\x00-\x1f]*'
# The inside of a JSON string, with something in it.
_STRING = re.compile(rb'(?=.)%s(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})%s)*' % (_PLAIN, _PLAIN))
# No line starts with this.
_NO_PATTERN = (b"\n", b"", 0, 0)
# A server whose events differ in more than their text is not worth studying for ever.
_PATTERN_TRIES = 3
# A reply may be this much longer than any multiple of max_tokens allows.
_SPARE_TOKENS = 128
# Seldom more than one token: three letters, or one byte of anything else.
_PIECE = re.compile(rb"(?s) ?[A-Za-z]{1,3}|.")


class Stream:
    """With `skims`, it keeps no whole text, and decodes only the events that say something new.

    An event that is the one before with other text in it can only be more output.
    """

    def __init__(
        self,
        shows_ids: bool = False,
        input_tokens: int | None = None,
        skims: bool = False,
        max_tokens: float = math.inf,
    ) -> None:
        self.shows_ids = shows_ids
        self.max_tokens = max_tokens
        self.text = ""
        self.reasoning = ""
        # By index: each call's name and arguments, as far as they have come.
        self.calls: dict[int, dict[str, str]] = {}
        # For each token, OpenAI's entry with its alternatives.
        self.logprobs: list[dict[str, Any]] = []
        self.arrivals: list[float] = []
        self.finish_reason: str | None = None
        self.input_tokens = input_tokens
        self.refused = False
        self._counted_tokens: int | None = None
        # Each as the inside of a JSON string.
        self._ending: deque[bytes] = deque(maxlen=ENDING_CHUNKS)
        self._events = 0
        # The events before any output, and the server's own count of reasoning tokens.
        self._blank_events = self._reasoning_tokens = 0
        self._finished_at = 0.0
        self._error: str | None = None
        self._buffer = b""
        self._other = b""
        # What came before the text and after it, and the bounds of the text between them.
        self._pattern = _NO_PATTERN
        self._tries = _PATTERN_TRIES if skims else 0
        self._may_try = self._tries

    @property
    def estimated(self) -> bool:
        """A chunk is not a token, so without the server's own count ours is a guess."""
        return not self._counted_tokens and (self._counted_tokens is None or bool(self._ending))

    @property
    def output_tokens(self) -> int:
        return len(self.arrivals) if self.estimated else self._counted_tokens or 0

    @property
    def ending(self) -> str:
        """The end of its text and reasoning, which is kept even with `skims`."""
        return str(json.loads((b'"%s"' % b"".join(self._ending)).decode(errors="replace")))

    @property
    def hidden_tokens(self) -> int:
        """Those that were counted and never sent. Several in one chunk are not hidden."""
        chunks = len(self.arrivals)
        if (extra := self.output_tokens - chunks) <= 0:
            return 0
        # One blank event may only name the role.
        signs = [0, self._blank_events - 1, 0 if self.reasoning else self._reasoning_tokens]
        # Of a chunk without text, such as a tool's call, the size is unknown.
        if len(self._ending) >= min(chunks, ENDING_CHUNKS) > 0:
            pieces = len(_PIECE.findall(self.ending.encode(errors="replace")))
            signs.append(self.output_tokens - pieces * chunks // min(chunks, ENDING_CHUNKS))
        return min(extra, max(signs))

    def feed(self, data: bytes, now: float) -> bool:
        """Return whether it was only a keep-alive."""
        lines = (self._buffer + data).split(b"\n")
        self._buffer = lines.pop()
        before, after, start, end = self._pattern
        events = self._events
        for line in filter(None, lines):
            if (
                line.startswith(before)
                and line.endswith(after)
                and _STRING.fullmatch(text := line[start:end])
            ):
                self.arrivals.append(now)
                self._ending.append(text)
                self._events += 1
                self._tries = self._may_try
            else:
                self._read_line(line, now)
                before, after, start, end = self._pattern
        if len(self._buffer) > MAX_LINE:
            self._buffer, self._error = b"", "the stream holds a line that does not end"
        # Some servers send each letter as an event.
        if self._events > 8 * self.max_tokens + _SPARE_TOKENS:
            raise HttpError(RUNAWAY)
        return self._events == events

    def read_whole(self, body: bytes, now: float) -> None:
        """A reply that was not streamed, as if it were one event."""
        try:
            reply = json.loads(body.decode(errors="replace"))
            for choice in reply.get("choices") or ():
                choice["delta"] = choice.get("message")
            self._read_event(reply, now)
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            self._other = body[:MAX_ERROR_BODY]

    def close(self, status: int, now: float) -> str | None:
        """Return why the reply is a failure, if it is one. Errors also arrive inside a 200."""
        self.feed(b"\n", now)
        if status != 200:
            self.refused |= is_refusal(self._other)
            return f"HTTP {status}: {self._error or error_text(self._other)}".rstrip(": ")
        if self._error:
            return self._error
        if self.finish_reason is None:
            streamed = self.arrivals or not self._other
            return "the stream ended without a finish reason" if streamed else "no stream came back"
        if self.finish_reason in _CUT_SHORT:
            return f"the engine gave up: finish reason {self.finish_reason}"
        if (self._counted_tokens or 0) > 2 * self.max_tokens + _SPARE_TOKENS:
            return RUNAWAY
        if not self.output_tokens:
            return NO_TOKENS
        # Tokens that decode to nothing may have come with the finish reason alone.
        self.arrivals = self.arrivals or [self._finished_at]
        return None

    def _read_line(self, line: bytes, now: float) -> None:
        field, _, value = line.strip().partition(b":")
        try:
            if field == b"data" and value.strip() not in (b"", b"[DONE]"):
                said = len(self.text) + len(self.reasoning)
                self._pattern = _NO_PATTERN
                self._events += 1
                self._read_event(json.loads(value.decode(errors="replace")), now)
                if self._tries and said < len(self.text) + len(self.reasoning):
                    self._learn(line)
            elif field == b"error":
                self._error, self.refused = error_text(value), is_refusal(value)
            elif field not in (b"", b"data", b"event", b"id", b"retry"):
                self._other = (self._other + line.strip())[:MAX_ERROR_BODY]
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            self._error = "the stream holds an event that is not an OpenAI chunk"

    def _learn(self, line: bytes) -> None:
        """From an event with one text in it, which brings no count and no finish."""
        texts = list(_TEXT.finditer(line))
        self._tries -= bool(texts)
        if len(texts) == 1 and self._counted_tokens is None and not self.finish_reason:
            start, end = texts[0].span(1)
            text = texts[0][1].decode(errors="replace")
            if self.text.endswith(text) or self.reasoning.endswith(text):
                self._pattern = (line[:start], line[end:], start, end - len(line))

    def _read_event(self, event: dict[str, Any], now: float) -> None:
        if event.get("error") or event.get("object") == "error":
            self._error, self.refused = _message(event), _blames_request(event)
            return
        if "token" in event:
            self._read_tgi_token(event["token"], event.get("details") or {}, now)
            return
        usage = event.get("usage") or {}
        if usage.get("completion_tokens") is not None:
            self._counted_tokens = token_count(usage["completion_tokens"])
        if usage.get("prompt_tokens") is not None:
            self.input_tokens = token_count(usage["prompt_tokens"])
        details = usage.get("completion_tokens_details")
        if isinstance(details, dict) and details.get("reasoning_tokens"):
            self._reasoning_tokens = token_count(details["reasoning_tokens"])
        if sum(self._read_choice(choice, now) for choice in event.get("choices") or ()):
            self.arrivals.append(now)
        self._blank_events += not self.arrivals

    def _read_tgi_token(self, token: dict[str, Any], details: dict[str, Any], now: float) -> None:
        if self.shows_ids:
            self.text += f"{', ' if self.arrivals else ''}{token.get('id')}"
        elif not token.get("special"):
            self.text += self._noted(token.get("text"))
        self.arrivals.append(now)
        # Here an event is always one token.
        self._counted_tokens = token_count(details.get("generated_tokens") or len(self.arrivals))
        if details.get("input_length"):
            self.input_tokens = token_count(details["input_length"])
        if details.get("finish_reason"):
            self.finish_reason = str(details["finish_reason"])

    def _read_choice(self, choice: dict[str, Any], now: float) -> bool:
        """Return whether it carries output. A bare role does not, and nor does a bare finish."""
        delta = choice.get("delta") or {}
        text = choice["text"] if "text" in choice else delta.get("content")
        self.text += self._noted(text)
        # On FastDeploy's completions route it stands beside the text.
        said = delta or choice
        reasoning = said.get("reasoning") or said.get("reasoning_content")
        self.reasoning += self._noted(reasoning)
        if choice.get("finish_reason"):
            self.finish_reason, self._finished_at = str(choice["finish_reason"]), now
        if not self._may_try:
            self._read_calls(said.get("tool_calls") or [])
            self.logprobs += _entries(choice.get("logprobs") or {})
        if text or reasoning or said.get("tool_calls"):
            return True
        return text == "" and not delta.get("role") and not choice.get("finish_reason")

    def _read_calls(self, calls: list[dict[str, Any]]) -> None:
        for place, call in enumerate(calls):
            own = self.calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
            for key, part in (call.get("function") or {}).items():
                if key in own and part:
                    own[key] += part if isinstance(part, str) else json.dumps(part)

    def _noted(self, text: str | None) -> str:
        if text:
            self._ending.append(encode_basestring_ascii(text)[1:-1].encode())
        return text or ""


def _entries(logprobs: dict[str, Any]) -> list[dict[str, Any]]:
    """In the chat route's shape. The completions route has a list for each field."""
    if "top_logprobs" not in logprobs:
        return list(logprobs.get("content") or ())
    pairs = zip(logprobs.get("tokens") or (), logprobs["top_logprobs"] or ())
    return [
        {
            "token": token,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
        }
        for token, top in pairs
    ]


def token_count(value: Any) -> int:
    if not 0 <= (count := int(value)) < 1 << 32:
        raise ValueError(value)
    return count


def error_text(body: bytes) -> str:
    text = body.decode(errors="replace").strip()
    try:
        return _message(json.loads(text))
    except (ValueError, RecursionError):
        return text[:MAX_ERROR]


def is_refusal(body: bytes) -> bool:
    """Whether an error says that the request is at fault. FastDeploy sends those with HTTP 500."""
    try:
        return _blames_request(json.loads(body.decode(errors="replace")))
    except (ValueError, RecursionError):
        return False


def _blames_request(reply: Any) -> bool:
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    return isinstance(error, dict) and (
        str(error.get("type")).startswith("invalid_request")
        # To FastDeploy, a model that it does not have is an internal error.
        or error.get("code") == "model_not_support"
    )


def _message(error: Any) -> str:
    for key in ("error", "detail", "message"):
        if isinstance(error, dict) and error.get(key):
            return _message(error[key])
    return (error if isinstance(error, str) else json.dumps(error))[:MAX_ERROR]
