"""Puts a name to whatever stops a rollout."""

from collections.abc import Iterator
from contextlib import contextmanager

from inferfleet.errors import Failure
from inferfleet.steps.rpc.connection import ConnectionLost


class GateFailure(Failure):
    def __init__(self, gate: str, message: str) -> None:
        super().__init__(message)
        self.gate = gate


@contextmanager
def gate(name: str) -> Iterator[None]:
    """A failure in here is this gate's, unless one within has claimed it."""
    try:
        yield
    except (GateFailure, ConnectionLost):
        raise
    except Failure as failure:
        raise GateFailure(name, str(failure)) from None
