"""Finds which of OpenAI's routes a replica answers, and whether it does so without its key."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from inferfleet.probe.llm.client import Client, Dialect
from inferfleet.probe.llm.stream import NO_TOKENS

# For a route that nobody may need. A server that has none may never reply.
BRIEF_PATIENCE = 20
_OUR_FIELDS = ("model", "stream_options")
_WRONG_KEY = "not-the-key"


async def route_errors(
    client: Client, routes: Sequence[str], required: Sequence[str]
) -> dict[str, str | None]:
    """Why each of "chat", "completions" and "embeddings" gives no answer; None if it gives one."""
    errors = {}
    for route in routes:
        patience = client.patience if route in required else min(client.patience, BRIEF_PATIENCE)
        errors[route] = await _error(Client(client.endpoint, _on(route, client.dialect), patience))
    return errors


async def lets_anyone_in(client: Client) -> bool:
    """Whether it answers with no key, or with a wrong one. Routes may be guarded one by one."""
    dialects = [client.dialect]
    if client.dialect.task == "generate" and client.dialect.prompts != "ids as text":
        dialects += [_on(route, client.dialect) for route in ("chat", "completions")]
    strangers = [
        Client(replace(client.endpoint, key=key), dialect, client.patience)
        for key in (None, _WRONG_KEY)
        for dialect in dialects
    ]
    return None in await asyncio.gather(*map(_error, strangers))


def _on(route: str, dialect: Dialect) -> Dialect:
    api = "embeddings" if route == "embeddings" else "openai"
    greedy = dialect.greedy if dialect.api == "openai" else {"temperature": 0}
    return replace(dialect, api=api, chat=route == "chat", greedy=greedy)


async def _error(client: Client) -> str | None:
    prompt = "1, 1000, 2000" if client.dialect.prompts == "ids as text" else "Hello"
    record, _ = await client.ask(prompt, 2)
    extra = {key: value for key, value in client.dialect.extra.items() if key in _OUR_FIELDS}
    # The user's own fields may be meant for another route.
    if record.refused and extra != client.dialect.extra:
        return await _error(replace(client, dialect=replace(client.dialect, extra=extra)))
    return None if record.error == NO_TOKENS else record.error
