"""Which rollouts have ended, and which services a rollback reverts."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median_low

from inferfleet.errors import Failure
from inferfleet.fleet.schema.cards import card_name
from inferfleet.plan.host.placement import shares_of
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
    # The places that run the release of the goals already.
    arrived: Sequence[Place] = ()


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
    leaving: set[tuple[str, str | None]] = set()
    for place, mark in marks.items():
        before, current = seen[place].before, seen[place].current
        if before and before.kind == "rollback":
            targets[place], left, revision = mark, before.current, before.revision
        elif mark.rollout != newest:
            continue
        elif mark.kind == "rollback":
            left, revision = mark.current, mark.revision
        else:
            targets[place], left, revision = mark, current, seen[place].revision
        # Only a driver has changed where the release stays.
        if left != (mark.release if place in targets else current):
            leaving.add((place[1], left))
        # Unequal hosts have other ids for the same settings.
        if revision and revision != (mark if place in targets else seen[place]).revision:
            leaving.add((place[1], revision))
    # A release that went out in several runs, as with --limit, goes back in one.
    for place, one in seen.items():
        is_left = any((place[1], name) in leaving for name in (one.current, one.revision) if name)
        # A rollback's checkpoint leads forward, to the release that was undone.
        if is_left and not (place in marks and marks[place].kind == "rollback"):
            targets.setdefault(place, marks.get(place))
    arrived = [
        place
        for place, mark in marks.items()
        if mark.kind == "rollback"
        and place not in targets
        and mark.current != seen[place].current
        and leaving & {(place[1], mark.current), (place[1], mark.revision)}
    ]
    possible = {place: mark for place, mark in targets.items() if mark and mark.proof}
    going = {service for _, service in (*possible, *arrived)}
    newcomers = sorted({service for _, service in targets} - going)
    goals = {place: _with_the_rest(place, seen, possible) for place in targets if place[1] in going}
    return RollbackPlan(newest, goals, newcomers=newcomers, arrived=arrived)


def _with_the_rest(
    place: Place, seen: Mapping[Place, ObservedService], marks: Mapping[Place, Checkpoint]
) -> Checkpoint | None:
    """The hosts that got the new settings first say what the fleet ran before.

    A host that followed later may have skipped that, as when it was drained.
    """
    own = marks.get(place)
    others = (pair for pair in marks.items() if pair[0][1] == place[1])
    earlier = [mark for at, mark in others if mark.revision not in (None, seen[at].revision)]
    first = min((mark.rollout for mark in earlier), default=None)
    wanted = {name for m in earlier if m.rollout == first for name in (m.revision, m.release)}
    if not (wanted and own and own.revision) or own.rollout == first:
        return own
    return next(
        (k for k in (own, *kept_releases(seen[place])) if {k.revision, k.release} & wanted), None
    )


def plan_return(seen: Mapping[Place, ObservedService], release: str) -> RollbackPlan:
    """To a release that some host keeps. Others go to their own release of the same settings."""
    if cut := [s.before.kind for s in seen.values() if s.before and s.before.kind != "rollback"]:
        raise Failure(f"A {cut[0]} was cut short. Finish it, or run rollback without --to.")
    kept = {place: kept_releases(one) for place, one in seen.items()}
    found = {
        p: k for p, some in kept.items() for k in some if (k.release or "").startswith(release)
    }
    running = {p: s for p, s in seen.items() if (s.current or "").startswith(release) and s.proof}
    ids = {*(one.release for one in found.values()), *(one.current for one in running.values())}
    if len(ids) != 1:
        problem = "names several releases" if ids else "is not a release that these hosts keep"
        raise Failure(f'"{release}" {problem}. {_choices(kept)}')
    services = {service for _, service in (*found, *running)}
    revisions = {one.revision for one in found.values()} | {s.revision for s in running.values()}
    revisions -= {None}
    # For a release from before revisions were recorded.
    replaced_in = {one.rollout for one in found.values() if not one.revision} - {""}

    goals: dict[Place, Checkpoint | None] = {}
    arrived = []
    for place, one in seen.items():
        if place[1] not in services or not one.current:
            continue
        is_there = one.current in ids or (place not in found and one.revision in revisions)
        if is_there and not one.before:
            arrived.append(place)
        else:
            alike = (k for k in kept[place] if k.revision in revisions or k.rollout in replaced_in)
            goals[place] = found.get(place) or next(alike, None)
    marks = (mark.rollout for one in seen.values() for mark in (one.before, one.last) if mark)
    return RollbackPlan(max(marks, default=""), goals, arrived=arrived)


def kept_releases(seen: ObservedService) -> list[Checkpoint]:
    """Those that have passed, the newest first."""
    older = sorted(seen.older, key=lambda one: -(one.state.get("started") or 0))
    return [one for one in (seen.last, *older) if one and one.proof and one.release]


def _choices(kept: Mapping[Place, Sequence[Checkpoint]]) -> str:
    lines = {
        one.release: f"  {one.release}  {service}: {one.versions.engine}, {one.versions.model}"
        for (_, service), some in kept.items()
        for one in some
    }
    advice = "rollout.keep says how many a host keeps, and history shows when each ran."
    return "\n".join([f"They keep{':' if lines else ' none.'}", *lines.values(), advice])


def clash(goal: Checkpoint, holder: ObservedService) -> str | None:
    """What the checkpoint's release needs, and a service has."""
    needs = shares_of(goal.manifest.get("cards", []), goal.manifest.get("card_share"))
    has = shares_of(holder.cards, holder.card_share)
    cards = (card for card in has if round(has[card] + needs.get(card, 0), 6) > 1)
    clashes = [f"card {card_name(card)}" for card in cards]
    clashes += [f"port {port}" for port in holder.ports if port in goal.manifest.get("ports", [])]
    return next(iter(clashes), None)


def _mark(seen: ObservedService) -> Checkpoint | None:
    """What `last` is, or will be once a checkpoint that awaits closing has been closed."""
    before = seen.before
    if not before or before.kind != "serve":
        return seen.last
    is_last = before.has_changed(seen.current, seen.proof) or before.was_moved(seen)
    return before if is_last else seen.last
