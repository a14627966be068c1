"""The probe's questions: a service's checks, and samples of what the model says by itself."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from inferfleet.probe.errors import Failure
from inferfleet.probe.llm.client import Client, Prompt, Record
from inferfleet.probe.llm.embeddings import WholeReply
from inferfleet.probe.llm.stream import NO_TOKENS, Stream
from inferfleet.probe.quality.expectations import shown_answer, unmet
from inferfleet.probe.quality.haystack import hide
from inferfleet.probe.quality.scoring import (
    EXPECTATIONS,
    SAMPLES,
    complaint,
    garbling,
    judge,
    quoted,
    texts_of,
)

SAMPLE_TOKENS = 32
# More than any of the samples' prompts has.
_PROMPT_TOKENS = 12
# For a model that has spent a check's tokens on reasoning.
THINKING_TOKENS = (256, 1024, 4096)
# What each API that gives no text gives instead.
WHOLE_REPLIES = {"embeddings": "embedding", "rerank": "score"}
MAX_FAULT = 700

Report = Callable[[str, int, int], None]


class Verdict(NamedTuple):
    shown: str
    passes: bool
    # Where the tokens went, if not into a whole answer.
    cause: str = ""
    # What the answer should have done.
    unmet: str = ""


async def answer(client: Client, prompt: str, max_tokens: int, chat: bool) -> str:
    return _answered(prompt, *await client.reply(prompt, max_tokens, chat)).text


def _answered(prompt: str, record: Record, reply: WholeReply | Stream) -> WholeReply | Stream:
    if record.error:
        raise Failure(f"no answer to {json.dumps(prompt, ensure_ascii=False)}: {record.error}")
    return reply


async def put_check(client: Client, check: Mapping[str, Any]) -> Verdict:
    client, api = replace(client, dialect=client.dialect.for_check(check)), client.dialect.api
    if any(key in check for key in EXPECTATIONS):
        return await _put_question(client, check)
    asked = (answer(client, text, check["max_tokens"], False) for text in texts_of(check, api))
    return Verdict(*judge(check, await asyncio.gather(*asked), api))


async def _put_question(client: Client, check: Mapping[str, Any]) -> Verdict:
    prompt, tokens, chat = _prompt_of(check), check["max_tokens"], check["chat"]
    reply = _answered(check["prompt"], *await client.reply(prompt, tokens, chat))
    assert isinstance(reply, Stream), "only a service that generates has such a check"
    for more in THINKING_TOKENS:
        if not (check.get("may_think") and _needs_more(check, reply) and unmet(check, reply)):
            break
        record, longer = await client.reply(prompt, more, chat)
        # Its context has no room for so many.
        if record.refused:
            break
        reply, tokens = cast(Stream, _answered(check["prompt"], record, longer)), more
    cause = _where_tokens_went(reply, tokens, chat)
    if "calls" in check and not unmet(check, reply):
        # An engine has one parser for streamed calls, and another for whole ones.
        error, reply = await client.whole_reply(prompt, tokens, chat)
        if error:
            raise Failure(f"no answer to {quoted(check['prompt'])}, unless it is streamed: {error}")
        cause = "Only its streamed answer is right."
    fault = unmet(check, reply)
    return Verdict(shown_answer(check, reply), not fault, cause, fault or "")


def _prompt_of(check: Mapping[str, Any]) -> Prompt:
    """`prompt` is always there to be shown. Where there are `messages`, they hold it."""
    if "fact" in check:
        return hide(check["fact"], check["prompt"], check["input_tokens"])
    prompt: Prompt = check.get("messages") or check["prompt"]
    return prompt


def _needs_more(check: Mapping[str, Any], reply: Stream) -> bool:
    is_json = "calls" in check or "json_schema" in check
    return _was_thinking(reply) or (is_json and reply.finish_reason == "length")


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
    verdict = await put_check(client, check)
    if not verdict.passes:
        raise Failure(complaint(check, verdict.shown, verdict.cause, verdict.unmet))
    return verdict.shown


async def put_questions(
    clients: Sequence[Client], checks: Sequence[Mapping[str, Any]], width: int, report: Report
) -> list[str | None]:
    """What is wrong with each answer. The replicas share them, with `width` at once on each."""
    faults: dict[int, str | None] = {}
    waiting = iter(enumerate(checks))

    async def work(client: Client) -> None:
        for number, check in waiting:
            try:
                await pass_check(client, check)
                faults[number] = None
            except Failure as failure:
                faults[number] = str(failure)[:MAX_FAULT]
            report("questions", len(faults), len(checks))

    await asyncio.gather(*(work(client) for _ in range(width) for client in clients))
    return [faults[number] for number in range(len(checks))]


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
