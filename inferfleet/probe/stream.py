"""Reads a streamed reply, OpenAI's or TGI's: its text, its token counts and when output arrived."""

from __future__ import annotations

import json
from typing import Any

MAX_ERROR = 2000
NO_TOKENS = "the reply holds no tokens"
_CUT_SHORT = ("abort", "error", "recover_stop")


class Stream:
    def __init__(self, shows_ids: bool = False, input_tokens: int | None = None) -> None:
        self.shows_ids = shows_ids
        self.text = ""
        self.reasoning = ""
        self.arrivals: list[float] = []
        self.finish_reason: str | None = None
        self.input_tokens = input_tokens
        self._counted_tokens: int | None = None
        self._finished_at = 0.0
        self._error: str | None = None
        self._buffer = b""
        self._other = b""

    @property
    def estimated(self) -> bool:
        """A chunk is not a token, so without the server's own count ours is a guess."""
        return self._counted_tokens is None

    @property
    def output_tokens(self) -> int:
        return len(self.arrivals) if self._counted_tokens is None else self._counted_tokens

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        for line in lines:
            self._read_line(line.strip(), now)

    def close(self, status: int, now: float) -> str | None:
        """Return why the reply is a failure, if it is one. Errors also arrive inside a 200."""
        self.feed(b"\n", now)
        if status != 200:
            return f"HTTP {status}: {self._error or error_text(self._other)}".rstrip(": ")
        if self._error:
            return self._error
        if self.finish_reason is None:
            streamed = self.arrivals or not self._other
            return "the stream ended without a finish reason" if streamed else "no stream came back"
        if self.finish_reason in _CUT_SHORT:
            return f"the engine gave up: finish reason {self.finish_reason}"
        if not self.output_tokens:
            return NO_TOKENS
        # Tokens that decode to nothing may have come with the finish reason alone.
        self.arrivals = self.arrivals or [self._finished_at]
        return None

    def _read_line(self, line: bytes, now: float) -> None:
        field, _, value = line.partition(b":")
        try:
            if field == b"data" and value.strip() not in (b"", b"[DONE]"):
                self._read_event(json.loads(value.decode(errors="replace")), now)
            elif field == b"error":
                self._error = error_text(value)
            elif field not in (b"", b"data", b"event", b"id", b"retry"):
                self._other = (self._other + line)[:MAX_ERROR]
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            self._error = "the stream holds an event that is not an OpenAI chunk"

    def _read_event(self, event: dict[str, Any], now: float) -> None:
        if event.get("error") or event.get("object") == "error":
            self._error = _message(event)
            return
        if "token" in event:
            self._read_tgi_token(event["token"], event.get("details") or {}, now)
            return
        usage = event.get("usage") or {}
        if usage.get("completion_tokens") is not None:
            self._counted_tokens = int(usage["completion_tokens"])
        if usage.get("prompt_tokens") is not None:
            self.input_tokens = int(usage["prompt_tokens"])
        if sum(self._read_choice(choice, now) for choice in event.get("choices") or ()):
            self.arrivals.append(now)

    def _read_tgi_token(self, token: dict[str, Any], details: dict[str, Any], now: float) -> None:
        if self.shows_ids:
            self.text += f"{', ' if self.arrivals else ''}{token.get('id')}"
        elif not token.get("special"):
            self.text += token.get("text") or ""
        self.arrivals.append(now)
        # Here an event is always one token.
        self._counted_tokens = int(details.get("generated_tokens") or len(self.arrivals))
        if details.get("input_length"):
            self.input_tokens = int(details["input_length"])
        if details.get("finish_reason"):
            self.finish_reason = str(details["finish_reason"])

    def _read_choice(self, choice: dict[str, Any], now: float) -> bool:
        """Return whether it carries output. A bare role does not, and nor does a bare finish."""
        delta = choice.get("delta") or {}
        text = choice["text"] if "text" in choice else delta.get("content")
        self.text += text or ""
        self.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
        if choice.get("finish_reason"):
            self.finish_reason, self._finished_at = str(choice["finish_reason"]), now
        if text or any(delta.get(key) for key in ("reasoning", "reasoning_content", "tool_calls")):
            return True
        return text == "" and not delta.get("role") and not choice.get("finish_reason")


def error_text(body: bytes) -> str:
    text = body.decode(errors="replace").strip()
    try:
        return _message(json.loads(text))
    except (ValueError, RecursionError):
        return text[:MAX_ERROR]


def _message(error: Any) -> str:
    for key in ("error", "detail", "message"):
        if isinstance(error, dict) and error.get(key):
            return _message(error[key])
    return (error if isinstance(error, str) else json.dumps(error))[:MAX_ERROR]
