"""The records that cross the wire. Most are stored too, so a key keeps its name for good."""

from __future__ import annotations

from typing import Any, TypedDict


class Job(TypedDict):
    """Slow work on one service, which the host does detached."""

    # Asking for an equal job again re-attaches to it.
    id: str
    # The name of a function in probe/jobs/tasks.py, or "batch".
    task: str
    arguments: dict[str, Any]
    # Each replica's restart count. One more, and the job fails.
    restarts: list[int]
    # Seconds for the engine to become ready.
    timeout: float
    # Patterns in the engine's log, each with what it means.
    failures: dict[str, str]
