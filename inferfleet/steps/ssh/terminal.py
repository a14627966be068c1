"""Asks for a secret in the middle of connecting. All other work waits meanwhile."""

import getpass
import os
import signal
import time
from types import FrameType

import gevent

from inferfleet.steps.deadline import deadline

# The prompts shown so far. A login that failed during one may only have timed out.
questions: list[str] = []


def has_terminal() -> bool:
    return os.isatty(0)


def ask_secret(prompt: str) -> str:
    """The run's own signal handlers wait for the event loop, so they get a signal afterwards."""

    def stop(number: int, frame: FrameType | None) -> None:
        caught.append(number)
        raise EOFError

    caught: list[int] = []
    questions.append(prompt)
    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    asked = time.monotonic()
    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""
    finally:
        deadline.began += time.monotonic() - asked
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
            gevent.idle()
