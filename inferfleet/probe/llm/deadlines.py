"""Puts a time limit on a coroutine."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float, work: Awaitable[T]) -> T:
    """As asyncio.wait_for, which before Python 3.12 ignores a cancellation as `work` ends."""
    task = asyncio.ensure_future(work)
    # Otherwise asyncio prints an error that no one is left to read.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        if task.cancel():
            # It lets go of its socket before the caller closes that.
            await asyncio.wait([task])
    if not done:
        raise asyncio.TimeoutError
    return task.result()
