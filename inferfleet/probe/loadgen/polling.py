"""An event loop that wakes less often, since waking costs more than reading a token does."""

from __future__ import annotations

import asyncio
import select
import selectors
import time
from typing import Any

# So a token that follows another this closely is noted up to this much late. No other is.
REST_SECONDS = 0.001


class _RestingSelector(selectors.DefaultSelector):
    _rested_at = 0.0

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        # A request that is being sent is not kept waiting.
        self._rested_at = 0
        return super().register(fileobj, events, data)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        rest = self._rested_at - time.perf_counter()
        if rest > 0 and (timeout is None or timeout > rest):
            time.sleep(rest)
            timeout = timeout and timeout - rest
        if not (ready := super().select(0)) and timeout != 0:
            # epoll would round the wait up to the millisecond, and send each request that late.
            select.select([self], [], [], timeout)
            ready = super().select(0)
        self._rested_at = time.perf_counter() + REST_SECONDS if ready else 0
        return ready


def resting_loop() -> asyncio.AbstractEventLoop:
    return asyncio.SelectorEventLoop(_RestingSelector())
