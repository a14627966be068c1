"""Which rollouts have ended, and which services a rollback reverts."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median_low

from inferfleet.plan.host.survey import Checkpoint, ObservedService

# A host and a service.
Place = tuple[str, str]

# How the id of a rollout begins. So ids sort as text, in every version.
_COUNT = "%Y%m%d-%H%M%S"


@dataclass(frozen=True)
class RollbackPlan:
    # The rollout that is undone.
    rollout: str
    # The checkpoint that each place returns to. It is None where a host has nothing earlier,
    # and the service's other hosts do.
    goals: dict[Place, Checkpoint | None]
    # That rollout never ended, and is reverted as after a failed gate.
    is_cut_short: bool = False
    # The services that it installed for the first time, which stay.
    newcomers: Sequence[str] = ()


def ended(services: Iterable[ObservedService]) -> set[tuple[str, str]]:
    """The kind and id of each rollout that has succeeded. One host that knows it is enough."""
    return {one.ended for one in services if one.ended}


def next_rollout(services: Iterable[ObservedService], clocks: Sequence[float], run: str) -> str:
    """An id that sorts after every one that these hosts hold, whatever any clock says.

    It counts in seconds, and skips ahead to the hosts' time. That orders two rollouts which have no
    host in common, as with --limit. The end of the `run`'s id tells it from one of the same count.
    """
    counts = [median_low(clocks)]
    for one in services:
        rollouts = [mark.rollout for mark in (one.before, one.last) if mark]
        if one.ended:
            rollouts.append(one.ended[1])
        for rollout in rollouts:
            with suppress(ValueError):
                count = datetime.strptime(rollout.rpartition("-")[0], _COUNT)
                counts.append(count.replace(tzinfo=UTC).timestamp() + 1)
    return f"{datetime.fromtimestamp(max(counts), UTC):{_COUNT}}-{run.rpartition('-')[2]}"


def awaits_closing(seen: ObservedService, over: set[tuple[str, str]]) -> bool:
    """Its rollout has succeeded, and was interrupted only in saying so to each host."""
    return bool(seen.before and seen.proof and (seen.before.kind, seen.before.rollout) in over)


def plan_rollback(seen: Mapping[Place, ObservedService], wanted: Iterable[Place]) -> RollbackPlan:
    """To before the newest rollout that changed a release or a driver of the `wanted` services.

    A second call gives the same plan, less what is done, so a rollback is safe to repeat.
    """
    over = ended(seen.values())
    begun = [s.before for s in seen.values() if s.before and not awaits_closing(s, over)]
    if unfinished := [one.rollout for one in begun if one.kind == "serve"]:
        return RollbackPlan(max(unfinished), {}, is_cut_short=True)
    seen = {place: seen[place] for place in wanted}
    marks = {place: mark for place, one in seen.items() if (mark := _mark(one))}
    undone = [rollout for kind, rollout in over if kind == "rollback"]
    newest = max([*(mark.rollout for mark in marks.values()), *undone], default="")
    targets: dict[Place, Checkpoint | None] = {}
    leaving = set()
    for place, mark in marks.items():
        before, current = seen[place].before, seen[place].current
        if before and before.kind == "rollback":
            targets[place], left = mark, before.current
        elif mark.rollout != newest:
            continue
        elif mark.kind == "rollback":
            left = mark.current
        else:
            targets[place], left = mark, current
        # Only a driver has changed where the release stays.
        if left != (mark.release if place in targets else current):
            leaving.add((place[1], left))
    # A release that went out in several runs, as with --limit, goes back in one.
    for place, one in seen.items():
        if (place[1], one.current) in leaving:
            targets.setdefault(place, marks.get(place))
    possible = {place: mark for place, mark in targets.items() if mark and mark.proof}
    going = {service for _, service in possible}
    newcomers = sorted({service for _, service in targets} - going)
    targets = {place: possible.get(place) for place in targets if place[1] in going}
    return RollbackPlan(newest, targets, newcomers=newcomers)


def _mark(seen: ObservedService) -> Checkpoint | None:
    """What `last` is, or will be once a checkpoint that awaits closing has been closed."""
    before = seen.before
    is_last = before and before.kind == "serve" and before.has_changed(seen.current, seen.proof)
    return before if is_last else seen.last
