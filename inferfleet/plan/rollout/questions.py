"""A service's questions, and whether one release gets fewer right than another."""

import math
from dataclasses import dataclass
from typing import Any

from inferfleet.fleet import Service
from inferfleet.fleet.inputs.questions import read_questions
from inferfleet.plan.ids import content_id

# The chance that an equal release fails by its questions is below this.
SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class QuestionSet:
    file: str
    lines: list[int]
    checks: list[dict[str, Any]]
    digest: str
    max_drop: float


def questions_of(service: Service) -> QuestionSet | None:
    if not (path := service.quality.questions):
        return None
    questions = read_questions(path, service.task)
    checks = [one.check.asked(service.load["input_tokens"]) for one in questions]
    # Not the service's `request`: a change of that is one of the things to compare.
    return QuestionSet(
        path.name,
        [one.line for one in questions],
        checks,
        content_id(checks),
        service.quality.max_drop,
    )


@dataclass(frozen=True)
class Pairing:
    """Two releases' outcomes on the same questions: a 1 for each that is right, or a 0."""

    before: str
    after: str

    @property
    def lost(self) -> list[int]:
        pairs = zip(self.before, self.after, strict=True)
        return [number for number, (old, new) in enumerate(pairs) if old > new]

    @property
    def gained(self) -> int:
        return len(Pairing(self.after, self.before).lost)

    @property
    def drop(self) -> float:
        return (len(self.lost) - self.gained) / len(self.after)

    @property
    def chance(self) -> float:
        """That noise alone loses so many of the questions that changed: McNemar's exact test."""
        changed = len(self.lost) + self.gained
        ways = sum(math.comb(changed, gained) for gained in range(self.gained + 1))
        return float(ways / 2**changed)

    def is_worse(self, max_drop: float) -> bool:
        return self.drop > max_drop and self.chance < SIGNIFICANCE

    def __str__(self) -> str:
        counts = f"{self.after.count('1')} of {len(self.after)} questions right"
        changes = f"{len(self.lost)} lost, {self.gained} gained"
        return f"{counts}, against {self.before.count('1')} ({changes})"
