"""The time limit of `status`, which a monitor runs and which must end whatever hosts do."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import gevent

from inferfleet.errors import Failure

STATUS_SECONDS = 60
# The shares of the time by which these end. All hosts wait for the slowest, so one that hangs must
# leave time to ask the others.
CONNECTING, SURVEYING = 1 / 3, 2 / 3


class Overdue(Failure):
    pass


@dataclass
class Deadline:
    # None for a run without one.
    seconds: float | None = None
    began: float = 0

    def begin(self, seconds: str | None, hosts: int) -> None:
        """`seconds` is what the user has asked for. A large fleet gets one for each host."""
        if self.seconds:
            return
        self.began = time.monotonic()
        try:
            self.seconds = float(max(STATUS_SECONDS, hosts) if seconds is None else seconds)
        except ValueError:
            self.seconds = math.nan
        if not 1 <= self.seconds <= 86_400:
            raise Failure(f'The timeout "{seconds}" is no number of seconds. Write 1 to 86400.')

    def end(self) -> None:
        self.seconds = None

    @contextmanager
    def limit(self, share: float = 1) -> Iterator[None]:
        """Raise Overdue if the block is still waiting when this share of the time has passed."""
        if self.seconds is None:
            yield
            return
        # Not a Failure until it gets here, or code in the block would catch it and wait again.
        timer = gevent.Timeout(max(0, self.began + share * self.seconds - time.monotonic()))
        try:
            with timer:
                yield
        except gevent.Timeout as expired:
            if expired is not timer:
                raise
            cause = f"timed out {share * self.seconds:.0f} s into the run."
            raise Overdue(f"{cause} If it is only slow, raise --timeout.") from None


deadline = Deadline()
