"""A fingerprint of what a replica computes on fixed prompts."""

from __future__ import annotations

import asyncio
import base64
import json
import math
import struct
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.llm import http
from inferfleet.probe.llm.client import Client
from inferfleet.probe.quality.questions import answer
from inferfleet.probe.records import FINGERPRINT_VERSION, Fingerprint
from inferfleet.probe.service.endpoint import SHORT_PROMPT

# Open questions, on which a model is unsure and so shows a small change. To edit them, or the
# numbers below, is to raise FINGERPRINT_VERSION.
PROMPTS = (
    "Why do cities grow where rivers meet the sea?",
    "Write a Python function that merges two sorted lists.",
    "A train goes 140 km in 2 hours. How far in 5?",
    "Begin a story about a lighthouse keeper.",
    "Traduis en anglais : il pleut depuis lundi.",
    "Name a hobby, and say what is hard about it.",
)
# TGI gives no more alternatives than this.
TOKENS, ALTERNATIVES = 6, 5
# Enough of an embedding to tell whether its space has changed.
DIMENSIONS = 512
# The user's other fields may change the logits, or be meant for another route.
_KEPT_FIELDS = ("model", "chat_template_kwargs")

# The chosen token, and the likeliest with their logprobs.
Position = tuple[str, dict[str, float]]


async def take_fingerprint(client: Client, route: str, width: int) -> Fingerprint:
    """With `width` requests at once. Raises Failure if the engine gives no logprobs."""
    extra = {key: value for key, value in client.dialect.extra.items() if key in _KEPT_FIELDS}
    room = asyncio.Semaphore(width)
    ask: Callable[[Client, str], Awaitable[Any]] = _embedding
    if route != "embeddings":
        client = replace(client, dialect=replace(client.dialect, extra=extra, chat=route == "chat"))
        ask = _positions

    async def one(prompt: str) -> Any:
        async with room:
            return await ask(client, prompt)

    replies = await asyncio.gather(*map(one, PROMPTS))
    return Fingerprint(version=FINGERPRINT_VERSION, route=route, replies=list(replies))


async def require_logprobs(client: Client, route: str) -> None:
    """With one token, so that an engine without them is spared the prompts."""
    if route != "embeddings":
        asked = replace(client.dialect, chat=route == "chat")
        await _positions(replace(client, dialect=asked), SHORT_PROMPT, tokens=1)


async def require_alive(client: Client) -> None:
    """Any status will do."""
    try:
        await http.get(client.endpoint, "/v1/models", client.patience)
    except http.HttpError as error:
        raise Failure(f"it stopped answering when it was asked for logprobs: {error}") from None


async def _positions(client: Client, prompt: str, tokens: int = TOKENS) -> list[Position]:
    fields: dict[str, Any] = {"logprobs": ALTERNATIVES}
    if client.dialect.chat:
        fields = {"logprobs": True, "top_logprobs": ALTERNATIVES}
    error, reply = await client.whole_reply(prompt, tokens, **fields)
    try:
        positions = list(map(_position, reply.logprobs))
    except (LookupError, TypeError, ValueError):
        positions = []
    if not positions or not all(likeliest for _, likeliest in positions):
        raise Failure(f"the engine gives no logprobs{f' ({error})' if error else ''}")
    return positions


def _position(entry: dict[str, Any]) -> Position:
    likeliest: dict[str, float] = {}
    # Parts of different characters may look alike, and the first is the likeliest.
    for one in entry["top_logprobs"]:
        if one["logprob"] is not None and math.isfinite(one["logprob"]):
            likeliest.setdefault(str(one["token"]), round(min(0, one["logprob"]), 4))
    return str(entry["token"]), likeliest


async def _embedding(client: Client, text: str) -> dict[str, Any]:
    vector = json.loads(await answer(client, text, 0, False))
    length = math.hypot(*vector)
    start = [number / length for number in vector[:DIMENSIONS]]
    packed = base64.b64encode(struct.pack(f"<{len(start)}e", *start)).decode()
    return {"dimensions": len(vector), "start": packed}
