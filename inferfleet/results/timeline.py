"""Where a run's time goes, in seconds from its start."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Span = dict[str, Any]


@dataclass
class Clock:
    """Cuts a run into phases that leave no gap: each ends where the next begins."""

    read: Callable[[], float] = time.monotonic
    _marks: list[tuple[str, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._origin = self.read()

    @property
    def now(self) -> float:
        return round(self.read() - self._origin, 3)

    def begin(self, phase: str) -> None:
        self._marks.append((phase, self.now if self._marks else 0.0))

    def phases(self, until: float) -> list[Span]:
        ends = [*(began for _, began in self._marks[1:]), until]
        return [span(*mark, end) for mark, end in zip(self._marks, ends, strict=False)]


def span(phase: str, began: float, ended: float) -> Span:
    return {"phase": phase, "began": began, "seconds": round(ended - began, 3)}
