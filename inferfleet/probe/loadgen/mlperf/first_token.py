"""Tells of a reply's first token as it arrives. LoadGen reads its own clock, and takes no time."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from inferfleet.probe.llm import client, http
from inferfleet.probe.llm.stream import Stream

# What to call, for the request that the current task sends.
on_first_token: ContextVar[Callable[[], object]] = ContextVar("on_first_token")


class _Announcing(Stream):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._announce = on_first_token.get()

    def feed(self, data: bytes, now: float) -> bool:
        is_waiting = not self.arrivals
        is_keep_alive = super().feed(data, now)
        if is_waiting and self.arrivals:
            self._announce()
        return is_keep_alive


def announce_first_tokens() -> None:
    """Changes the client for good, so it is only for a process that was forked to send a load."""
    vars(client)["Stream"] = _Announcing
    # The client otherwise parses pieces in batches, long after the first has come.
    http._BACKLOG = 1
