"""The probe's questions: a service's checks, and samples of what the model says by itself."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inferfleet.probe.errors import Failure
from inferfleet.probe.llm.client import Client, Record
from inferfleet.probe.llm.embeddings import WholeReply
from inferfleet.probe.llm.stream import NO_TOKENS, Stream
from inferfleet.probe.quality.scoring import SAMPLES, complaint, garbling, judge, quoted, texts_of

SAMPLE_TOKENS = 32
# More than any of the samples' prompts has.
_PROMPT_TOKENS = 12
# For a model that has spent a check's tokens on reasoning.
THINKING_TOKENS = (256, 1024, 4096)
# What each API that gives no text gives instead.
WHOLE_REPLIES = {"embeddings": "embedding", "rerank": "score"}


class Verdict(NamedTuple):
    shown: str
    passes: bool
    # Where the tokens went, if not into a whole answer.
    cause: str = ""


async def answer(client: Client, prompt: str, max_tokens: int, chat: bool) -> str:
    return _answered(prompt, *await client.reply(prompt, max_tokens, chat)).text


def _answered(prompt: str, record: Record, reply: WholeReply | Stream) -> WholeReply | Stream:
    if record.error:
        raise Failure(f"no answer to {json.dumps(prompt, ensure_ascii=False)}: {record.error}")
    return reply


async def put_check(client: Client, check: Mapping[str, Any]) -> Verdict:
    client, api = replace(client, dialect=client.dialect.for_check(check)), client.dialect.api
    if check.get("contains"):
        return await _put_question(client, check)
    asked = (answer(client, text, check["max_tokens"], False) for text in texts_of(check, api))
    return Verdict(*judge(check, await asyncio.gather(*asked), api))


async def _put_question(client: Client, check: Mapping[str, Any]) -> Verdict:
    prompt, tokens, chat = check["prompt"], check["max_tokens"], check["chat"]
    reply = _answered(prompt, *await client.reply(prompt, tokens, chat))
    for more in THINKING_TOKENS:
        if not (check.get("may_think") and _was_thinking(reply)) or check["contains"] in reply.text:
            break
        record, longer = await client.reply(prompt, more, chat)
        # Its context has no room for so many.
        if record.refused:
            break
        reply, tokens = _answered(prompt, record, longer), more
    return Verdict(*judge(check, [reply.text]), _where_tokens_went(reply, tokens, chat))


def _where_tokens_went(reply: WholeReply | Stream, tokens: int, chat: bool) -> str:
    if _was_thinking(reply):
        advice = "Raise its" if chat else "Give the check chat: true, and raise its"
        return f"The model spent its {tokens} tokens on reasoning. {advice} max_tokens."
    if reply.reasoning and not reply.text.strip():
        return "The whole reply was reasoning." + ("" if chat else " Give the check chat: true.")
    is_cut = reply.finish_reason == "length"
    return f"The reply was cut at the check's max_tokens, {tokens}." if is_cut else ""


def _was_thinking(reply: WholeReply | Stream) -> bool:
    """Its reasoning may have a field of its own, stand in the text, or be left out."""
    shows_reasoning = reply.reasoning or re.search(r"</?think>|\[THINK\]", reply.text)
    return reply.finish_reason == "length" and bool(shows_reasoning or not reply.text)


async def pass_check(client: Client, check: Mapping[str, Any]) -> str:
    """Return what to show of the answer."""
    shown, passes, cause = await put_check(client, check)
    if not passes:
        raise Failure(complaint(check, shown, cause))
    return shown


async def take_samples(client: Client, load: Mapping[str, int]) -> list[str]:
    """No longer than the workload's requests, for which the engine's context may be sized."""
    room = load["input_tokens"] + load["output_tokens"] - _PROMPT_TOKENS
    replies = []
    for prompt in SAMPLES:
        record, text = await client.ask(prompt, max(4, min(room, SAMPLE_TOKENS)), thinking=True)
        if record.error not in (None, NO_TOKENS):
            raise Failure(f"no answer to {quoted(prompt)}: {record.error}")
        replies.append(text)
    return replies


def garble_complaint(replies: Sequence[str], api: str) -> str | None:
    if api in WHOLE_REPLIES:
        is_alike = replies[0] == replies[1]
        return f"it gives two texts the same {WHOLE_REPLIES[api]}." if is_alike else None
    sign = garbling(replies)
    return sign and f"its output {sign}: {show_samples(replies)}."


def show_samples(replies: Sequence[str]) -> str:
    return ", and ".join(f"{quoted(r)} after {quoted(p)}" for p, r in zip(SAMPLES, replies))
