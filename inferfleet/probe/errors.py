"""The failures of code that runs on a host, and their form on the wire."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Failure(Exception):
    """Something went wrong, and the message tells the operator what and how to fix it."""


class ReplicaFailure(Failure):
    """One of a service's replicas is at fault, so its log is the one to show."""

    def __init__(self, message: str, replica: int) -> None:
        super().__init__(message)
        self.replica = replica


class DiskFull(Failure):
    """Its message already says so, and what to do."""


class HashMismatch(Failure):
    def __init__(self, message: str, file: str) -> None:
        super().__init__(message)
        self.file = file


def outcome_from(failure: Failure) -> dict[str, Any]:
    file = {"file": failure.file} if isinstance(failure, HashMismatch) else {}
    return {"error": str(failure), "kind": type(failure).__name__, **file}


def failure_of(outcome: Mapping[str, Any]) -> Failure:
    """It keeps its type where a caller on the other side acts on that."""
    if outcome.get("kind") == HashMismatch.__name__:
        return HashMismatch(outcome["error"], outcome["file"])
    return (DiskFull if outcome.get("kind") == DiskFull.__name__ else Failure)(outcome["error"])
