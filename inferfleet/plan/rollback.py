"""Which services a rollback takes back: those that the newest rollout has changed."""

from collections.abc import Mapping
from dataclasses import dataclass

from inferfleet.plan.survey import Checkpoint, SeenService

# A host and a service.
Place = tuple[str, str]


@dataclass(frozen=True)
class Way:
    # The rollout that is undone.
    rollout: str
    # The checkpoint that each place returns to; None where it has nothing earlier.
    goals: dict[Place, Checkpoint | None]


def way_back(seen: Mapping[Place, SeenService]) -> Way:
    """Finding the same way again, less what is done, makes a rollback safe to repeat."""
    marks = {place: mark for place, one in seen.items() if (mark := _mark(one))}
    newest = max((mark.rollout for mark in marks.values()), default="")
    changed = {place: mark for place, mark in marks.items() if mark.rollout == newest}
    goals: dict[Place, Checkpoint | None] = {
        place: mark for place, mark in changed.items() if mark.kind != "rollback"
    }
    # A release that went out in several runs, as with --limit, goes back in one.
    leaving = {
        (place[1], mark.current if mark.kind == "rollback" else seen[place].current)
        for place, mark in changed.items()
        if mark.current != seen[place].current
    }
    for place, one in seen.items():
        if place not in changed and (place[1], one.current) in leaving:
            goals[place] = marks.get(place)
    return Way(newest, goals)


def _mark(seen: SeenService) -> Checkpoint | None:
    """A rollout that was cut short is the newest, and has its checkpoint still open."""
    is_cut_short = seen.before and seen.before.kind == "serve" and seen.before.release
    return seen.before if is_cut_short else seen.last
