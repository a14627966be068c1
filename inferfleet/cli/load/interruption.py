"""Lets a signal end a coroutine in good order, so that what it has found can still be written."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Interruption:
    # The exit status that the first signal calls for, and zero until one comes.
    status = 0

    def __enter__(self) -> Self:
        self._pid = os.getpid()
        self._cancel: Callable[[], object] | None = None
        # Under nohup a hang-up is ignored, and stays so.
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._before = {number: signal.signal(number, self._note) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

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

    def _note(self, number: int, _: object) -> None:
        # A forked process inherits this handler, and is ended by its parent.
        if os.getpid() == self._pid and not self.status:
            self.status = 128 + number
            if self._cancel:
                self._cancel()
