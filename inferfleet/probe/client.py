"""Sends one streamed request and records what happened to it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

from inferfleet.probe import http
from inferfleet.probe.endpoint import Endpoint
from inferfleet.probe.stream import Stream

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


@dataclass(frozen=True)
class Dialect:
    """What a server accepts, as readiness found it."""

    model: str
    # True only for a server without the completions route.
    chat: bool = False
    fixed_length: dict[str, Any] = field(default_factory=dict)
    # The user's own fields, for every request.
    extra: dict[str, Any] = field(default_factory=dict)

    def request(
        self, prompt: str, max_tokens: int, chat: bool = False
    ) -> tuple[str, dict[str, Any]]:
        """The route and the body of a greedy request."""
        chat = chat or self.chat
        ask = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        body = {"model": self.model, **ask, "max_tokens": max_tokens, "temperature": 0}
        return CHAT if chat else COMPLETIONS, {**body, **self.extra}


@dataclass(frozen=True)
class Record:
    """Times are in seconds, and `start` is on the host's monotonic clock."""

    start: float
    duration: float
    status: int
    error: str | None
    # When each chunk of output arrived, counted from `start`.
    arrivals: list[float]
    input_tokens: int | None
    output_tokens: int
    estimated: bool
    finish_reason: str | None


@dataclass(frozen=True)
class Client:
    endpoint: Endpoint
    dialect: Dialect
    patience: float

    async def ask(self, prompt: str, max_tokens: int, chat: bool = False) -> tuple[Record, str]:
        """Let the model stop where it likes, and return its text too."""
        return await self._send(*self.dialect.request(prompt, max_tokens, chat))

    async def generate(self, prompt: str, tokens: int, **fields: Any) -> Record:
        """Ask for exactly `tokens` tokens, where the server allows that."""
        route, body = self.dialect.request(prompt, tokens)
        record, _ = await self._send(route, {**self.dialect.fixed_length, **body, **fields})
        return record

    async def _send(self, route: str, body: dict[str, Any]) -> tuple[Record, str]:
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        stream, status, start = Stream(), 0, time.perf_counter()
        try:
            status = await http.request(self.endpoint, route, body, stream.feed, self.patience)
            error = stream.close(status, time.perf_counter())
        except http.HttpError as failure:
            error = str(failure)
        record = Record(
            start=start,
            duration=time.perf_counter() - start,
            status=status,
            error=error,
            arrivals=[round(moment - start, 6) for moment in stream.arrivals],
            input_tokens=stream.input_tokens,
            output_tokens=stream.output_tokens,
            estimated=stream.estimated,
            finish_reason=stream.finish_reason,
        )
        return record, stream.text
