"""Finds out by trying what a server accepts: which route, and which of our own fields."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

from inferfleet.probe.llm.client import Dialect, Record

NO_SUCH_ROUTE = (404, 405, 501)

# Sends one short request.
Attempt = Callable[[Dialect], Awaitable[Record]]


async def negotiate(attempt: Attempt, dialect: Dialect, may_chat: bool) -> tuple[Dialect, Record]:
    """The first dialect that is not turned down, and its record. Else the given one, and why."""
    if dialect.api != "openai":
        return dialect, await attempt(dialect)
    found, record = await _drop_refused_fields(attempt, dialect)
    if not is_turned_down(record):
        return found, record
    if dialect.chat or not may_chat or await _is_users_fault(attempt, found, record):
        return dialect, record
    found, by_chat = await _drop_refused_fields(attempt, replace(dialect, chat=True))
    if record.refused and record.status not in NO_SUCH_ROUTE and by_chat.error:
        # A refusal says more than the failure of a route that was only a guess.
        return dialect, record
    return dialect if is_turned_down(by_chat) else found, by_chat


def is_turned_down(record: Record) -> bool:
    return record.refused or record.status in NO_SUCH_ROUTE


async def _drop_refused_fields(attempt: Attempt, dialect: Dialect) -> tuple[Dialect, Record]:
    """Do without as few of our own fields as the server allows."""
    variants = [dialect]
    if dialect.fixed_length:
        variants.append(replace(dialect, fixed_length={}))
    if dialect.asks_for_usage:
        variants += [replace(variant, stream_options=False) for variant in variants]
    for variant in variants:
        record = await attempt(variant)
        if not record.refused or record.status in NO_SUCH_ROUTE:
            break
    return variant, record


async def _is_users_fault(attempt: Attempt, dialect: Dialect, record: Record) -> bool:
    """Chat may ignore a field that completions refuses, and would so hide a mistake."""
    kept = ("model", "stream_options")
    bare = {key: value for key, value in dialect.extra.items() if key in kept}
    if not record.refused or bare == dialect.extra:
        return False
    return not is_turned_down(await attempt(replace(dialect, extra=bare)))
