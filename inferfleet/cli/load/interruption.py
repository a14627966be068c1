"""Lets a signal end a coroutine in good order, so that what it has found can still be written."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Interruption:
    """Cancels a coroutine when `note` is told of a signal."""

    def __init__(self) -> None:
        # The exit status that the first signal calls for, and zero until one comes.
        self.status = 0
        self._pid = os.getpid()
        self._cancel: Callable[[], object] | None = None

    def run(self, work: Coroutine[Any, Any, T]) -> T | None:
        """None if a signal has come."""
        with asyncio.Runner() as runner, suppress(asyncio.CancelledError):
            loop = runner.get_loop()
            task = loop.create_task(work)
            self._cancel = lambda: task.done() or loop.call_soon_threadsafe(task.cancel)
            if self.status:
                task.cancel()
            return loop.run_until_complete(task)
        return None

    def note(self, number: int, _: object) -> None:
        # A forked process inherits this handler, and is ended by its parent.
        if os.getpid() == self._pid and not self.status:
            self.status = 128 + number
            if self._cancel:
                self._cancel()
