"""Sends one streamed request and records what happened to it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Union

from inferfleet.probe.llm import http
from inferfleet.probe.llm.embeddings import Embedding, Score, WholeReply
from inferfleet.probe.llm.stream import NO_TOKENS, Stream
from inferfleet.probe.service.endpoint import TASK_APIS, Endpoint, under

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
TGI_STREAM = "/generate_stream"

BAD_REQUEST = (400, 422)
# What a reranker scores a prompt against. It bears on just one of quality/scoring.py's SAMPLES.
QUERY = "Which day comes after Tuesday?"

_LENGTH_FIELDS = ("max_completion_tokens", "n_predict")
_WHOLE_REPLIES: dict[str, type[WholeReply]] = {EMBEDDINGS: Embedding, RERANK: Score}

# Text, token ids, or a chat's messages.
Prompt = Union[str, list[int], list[dict[str, Any]]]


@dataclass(frozen=True)
class Dialect:
    """What a server accepts, as readiness found it."""

    model: str
    # True only for a server that is not to be asked through the completions route.
    chat: bool = False
    fixed_length: dict[str, Any] = field(default_factory=dict)
    # The user's own fields, for every request.
    extra: dict[str, Any] = field(default_factory=dict)

    # "openai", "embeddings", "rerank", or "tgi" for TGI's native route.
    api: str = "openai"
    greedy: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    # Whether a reply is held to its length by min_tokens.
    min_tokens: bool = False
    # What a synthetic prompt is made of: "words", "ids" or "ids as text".
    prompts: str = "words"
    # The length to which TGI cuts a prompt.
    truncate: int | None = None
    # False for a server that refuses that field.
    stream_options: bool = True

    @property
    def task(self) -> str:
        return next((task for task, api in TASK_APIS.items() if api == self.api), "generate")

    @property
    def asks_for_usage(self) -> bool:
        """The user's own stream_options can only be null."""
        return self.stream_options and "stream_options" not in self.extra

    def for_check(self, check: Mapping[str, Any]) -> Dialect:
        """A check may have fields of its own, and for a reranker its prompt is the query."""
        own = {"model": check["model"]} if check.get("model") else {}
        own |= check.get("request", {})
        query = {"query": check["prompt"]} if self.api == "rerank" else {}
        return replace(self, extra={**self.extra, **own, **query})

    def request(
        self, prompt: Prompt, max_tokens: int, chat: bool = False, **sampling: Any
    ) -> tuple[str, dict[str, Any]]:
        """The route and the body of a request, which is greedy unless it is given a temperature."""
        is_history = isinstance(prompt, list) and isinstance(prompt[0], dict)
        chat = chat or self.chat or is_history
        extra = {key: value for key, value in self.extra.items() if key != "stream_options"}
        if self.api == "embeddings":
            return EMBEDDINGS, {"model": self.model, "input": prompt, **extra}
        if self.api == "rerank":
            return RERANK, {"model": self.model, "query": QUERY, **extra, "documents": [prompt]}
        fields = {**extra, **sampling}
        if not fields.get("temperature"):
            fields = {**self.greedy, **fields}
        if self.api == "tgi" and not chat:
            if fields.get("temperature") == 0:
                del fields["temperature"]
            # As TGI's own chat route does.
            if "model" in fields:
                fields["adapter_id"] = fields.pop("model")
            cut = {"truncate": self.truncate} if self.truncate else {}
            parameters = {**cut, **fields, "max_new_tokens": max_tokens, "details": True}
            return TGI_STREAM, {"inputs": prompt, "parameters": parameters}
        if self.api == "tgi":
            # Unlike its native route, its chat route samples unless it is told otherwise.
            fields = {"temperature": 0, **fields}
        messages = prompt if is_history else [{"role": "user", "content": prompt}]
        ask = {"messages": messages} if chat else {"prompt": prompt}
        body = {"model": self.model, **ask, "max_tokens": max_tokens, **fields}
        return CHAT if chat else COMPLETIONS, body


@dataclass(frozen=True)
class Record:
    """Times are in seconds, and `start` is on the host's monotonic clock.

    For a request that was scheduled, `start` is when it was due, and `lag` how much later it went.
    """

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
    lag: float = 0
    asked_tokens: int = 0
    # The server has said that the request is at fault, so it is no use to send it again.
    refused: bool = False
    # The end of the reply's text. It is never stored.
    ending: str = ""
    # Output tokens that the server counted but did not stream.
    hidden_tokens: int = 0


@dataclass(frozen=True)
class Client:
    endpoint: Endpoint
    dialect: Dialect
    patience: float
    # For LoadGen, which reads its own clock. It is called for each piece from the first token on.
    on_token: Callable[[], object] | None = None

    async def ask(
        self, prompt: str, max_tokens: int, chat: bool = False, thinking: bool = False
    ) -> tuple[Record, str]:
        """Let the model stop where it likes, and return its text, or else its reply as JSON.

        With `thinking`, the text begins with the model's reasoning.
        """
        record, reply = await self.reply(prompt, max_tokens, chat)
        return record, reply.reasoning + reply.text if thinking else reply.text

    async def reply(
        self, prompt: Prompt, max_tokens: int, chat: bool = False
    ) -> tuple[Record, WholeReply | Stream]:
        return await self._send(*self.dialect.request(prompt, max_tokens, chat), max_tokens)

    async def whole_reply(
        self, prompt: Prompt, max_tokens: int, chat: bool = False, **fields: Any
    ) -> tuple[str | None, Stream]:
        """Not streamed, which takes other code in an engine. Returns any error, and the reply."""
        route, body = self.dialect.request(prompt, max_tokens, chat, **fields)
        route, reply, pieces = under(self.endpoint.base_path, route), Stream(), []
        try:
            status = await http.request(
                self.endpoint, route, body, lambda piece, _: pieces.append(piece), self.patience
            )
        except http.HttpError as failure:
            return str(failure), reply
        reply.read_whole(b"".join(pieces), time.perf_counter())
        return reply.close(status, time.perf_counter()), reply

    async def generate(
        self, prompt: Prompt, tokens: int, due: float | None = None, **fields: Any
    ) -> Record:
        """Ask for exactly `tokens` tokens, where the server allows that.

        Where it does not, the model may end its reply at once, and that is no failure.
        """
        dialect = self.dialect
        route, body = dialect.request(prompt, tokens, **fields)
        if route in (CHAT, COMPLETIONS):
            least = {"min_tokens": tokens} if dialect.min_tokens else {}
            body = {**dialect.fixed_length, **least, **body}
        record, reply = await self._send(route, body, tokens, due, skims=True)
        if record.error == NO_TOKENS and record.finish_reason != "length":
            record = replace(record, error=None, arrivals=[round(record.duration, 6)])
        return replace(record, asked_tokens=tokens, ending=reply.ending)

    async def _send(
        self,
        route: str,
        body: dict[str, Any],
        tokens: int,
        due: float | None = None,
        skims: bool = False,
    ) -> tuple[Record, WholeReply | Stream]:
        # The user's own fields may allow more.
        most = max(tokens, *(n for n in map(body.get, _LENGTH_FIELDS) if isinstance(n, int)), 0)
        stream: WholeReply | Stream = Stream(skims=skims, max_tokens=most)
        if route in _WHOLE_REPLIES:
            stream = _WHOLE_REPLIES[route](skims)
        if route in (CHAT, COMPLETIONS):
            body = {**body, "stream": True}
            if self.dialect.asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        elif self.dialect.prompts == "ids as text":
            # The fork counts no prompt, and without a tokenizer it decodes no reply.
            stream = Stream(True, body["inputs"].count(",") + 1, max_tokens=most)
        route = under(self.endpoint.base_path, route)
        status, sent = 0, time.perf_counter()
        start = sent if due is None else min(due, sent)
        try:
            status = await http.request(
                self.endpoint, route, body, self._reader(stream), self.patience, bool(self.on_token)
            )
            error = stream.close(status, time.perf_counter())
        except http.HttpError as failure:
            error = str(failure)
        record = Record(
            start=start,
            duration=time.perf_counter() - start,
            status=status,
            error=error,
            # To the microsecond. round(seconds, 6) would take longer than reading the token did.
            arrivals=[int((moment - start) * 1e6) / 1e6 for moment in stream.arrivals],
            input_tokens=stream.input_tokens,
            output_tokens=stream.output_tokens,
            estimated=stream.estimated,
            finish_reason=stream.finish_reason,
            lag=round(sent - start, 6),
            refused=stream.refused or status in BAD_REQUEST,
            hidden_tokens=stream.hidden_tokens,
        )
        return record, stream

    def _reader(self, stream: WholeReply | Stream) -> http.BodyReader:
        def read_and_tell(data: bytes, now: float) -> object:
            is_keep_alive = stream.feed(data, now)
            if self.on_token and stream.arrivals:
                self.on_token()
            return is_keep_alive

        return read_and_tell if self.on_token else stream.feed
