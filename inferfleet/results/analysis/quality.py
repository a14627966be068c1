"""What a run has found of a service's answers, in words, and how two runs differ in that."""

from collections.abc import Iterator, Sequence
from typing import Any

from inferfleet.plan.rollout.drift import (
    distance,
    drift_limit,
    figures_of,
    fingerprint_in,
    measure_of,
)
from inferfleet.plan.rollout.questions import Pairing
from inferfleet.probe.records import Quality
from inferfleet.results.storage.reader import Measured


def qualities(hosts: Sequence[Measured]) -> list[Quality]:
    return [one.summary["quality"] for one in hosts if one.summary.get("quality")]


def score(quality: Quality) -> str | None:
    outcomes = quality.get("questions", {}).get("outcomes")
    return outcomes and f"{outcomes.count('1')} of {len(outcomes)} right"


def quality_lines(hosts: Sequence[Measured]) -> Iterator[str]:
    """Where hosts differ, the worst is shown."""
    found = qualities(hosts)
    if asked := [one for one in found if "questions" in one]:
        worst = min(asked, key=lambda one: one["questions"]["outcomes"].count("1"))
        where = ", on the worst host" if len({*map(score, asked)}) > 1 else ""
        yield f"Questions: {score(worst)}{where}, from {worst['questions']['file']}."
    drifts = [one["drift"] for one in found if "drift" in one]
    if measured := [one for one in drifts if "value" in one]:
        most = max(measured, key=lambda one: one["value"] / one["limit"])
        yield f"Drift from release {most['against']}: {figures_of(most)}."
    elif drifts:
        yield f"Drift was skipped, as {drifts[0]['skipped']}."
    for task, scores in _tasks(found).items():
        yield f"lm-eval {task}: {_scores(scores)}."


def quality_warnings(one: Measured) -> Iterator[str]:
    drift = one.summary.get("quality", {}).get("drift", {})
    if drift.get("value", 0) > drift.get("limit", 0):
        yield f"it answers unlike release {drift['against']}"


def quality_changes(
    before: Sequence[Measured], after: Sequence[Measured]
) -> tuple[list[str], bool]:
    """A line for each measure that both runs have, and whether the later run answers worse."""
    old, new, lines, is_worse = qualities(before), qualities(after), [], False
    pairs = [(first, one) for first in old[:1] for one in new]
    asked = [
        (a["questions"], b["questions"]) for a, b in pairs if "questions" in a and "questions" in b
    ]
    pairings = [
        Pairing(a["outcomes"], b["outcomes"]) for a, b in asked if a["digest"] == b["digest"]
    ]
    if pairings:
        worst = max(pairings, key=lambda pairing: pairing.drop)
        is_worse = worst.is_worse(asked[0][1]["max_drop"])
        lines.append(f"{worst}{': worse' if is_worse else ''}.")
    elif asked:
        lines.append("The runs had different questions, so those are not compared.")
    marks = [(fingerprint_in(a), fingerprint_in(b)) for a, b in pairs]
    if distances := [
        (distance(a, b), a["route"]) for a, b in marks if a and b and a["route"] == b["route"]
    ]:
        value, route = max(distances)
        limit = drift_limit(route, old[0].get("noise", 0))
        figures = figures_of({"measure": measure_of(route), "value": value, "limit": limit})
        lines.append(f"The answers are {'unlike' if value > limit else 'alike'}: {figures}.")
    earlier = _tasks(old)
    for task, scores in _tasks(new).items():
        if task in earlier:
            lines.append(f"lm-eval {task}: {_scores(earlier[task])} -> {_scores(scores)}.")
    return lines, is_worse


def _tasks(found: list[Quality]) -> dict[str, dict[str, float]]:
    return next((one["tasks"] for one in found if "tasks" in one), {})


def _scores(scores: dict[str, Any]) -> str:
    shown = []
    for name, value in scores.items():
        metric, comma, kind = name.partition(",")
        if not metric.endswith("_stderr"):
            error = scores.get(f"{metric}_stderr{comma}{kind}")
            shown.append(f"{name} {value:.3f}" + ("" if error is None else f" ± {error:.3f}"))
    return ", ".join(shown)
