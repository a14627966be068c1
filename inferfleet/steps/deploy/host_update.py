"""One host's turn in a rollout: each of its services is withdrawn, stopped and brought back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from inferfleet.errors import Failure
from inferfleet.fleet import Rollout
from inferfleet.plan.rollout.waves import side_by_side, sizes, waves
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.gateway.controller import Door
from inferfleet.steps.rpc.connection import LinkLost
from inferfleet.steps.service.control import Slot, slot_of
from inferfleet.steps.service.evidence import bring_evidence, keep_failure


class Move(ABC):
    """What a rollout has to do to one service on one host."""

    @property
    @abstractmethod
    def slot(self) -> Slot: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """Completes "will ..."."""

    @property
    def interrupts(self) -> bool:
        """Whether it takes something out of service. If not, it need not wait for a wave."""
        seen = self.slot.seen
        is_cut_short = seen.before and not seen.proof
        return any(replica.answers for replica in seen.replicas) and not is_cut_short

    def withdraw(self) -> None:
        self.slot.drain()

    def stop(self) -> None:
        self.slot.halt()

    @abstractmethod
    def bring_back(self) -> None: ...


@dataclass(frozen=True)
class Turn:
    plan: HostPlan
    moves: Sequence[Move]
    # Done while all of them are stopped, such as a change of driver.
    meanwhile: Callable[[], None] | None = None

    @property
    def interrupts(self) -> bool:
        return any(move.interrupts for move in self.moves)

    def take(self, begin: Callable[[Slot], None]) -> None:
        """One after another, so that none is measured while another loads. Stops at a failure."""
        slots = {name: slot_of(self.plan, name) for name in self.plan.services}
        slots |= {move.slot.name: move.slot for move in self.moves}
        try:
            for slot in slots.values():
                slot.watch()
            for together in [self.moves] if self.meanwhile else [[move] for move in self.moves]:
                self._make(together, begin)
            # A service that starts can take the memory of one that was fine a moment ago.
            for slot in slots.values() if len(slots) > 1 else ():
                require_steady(slot, "while another service started")
        except Failure as failure:
            fail_host(self.plan, failure)

    def _make(self, moves: Sequence[Move], begin: Callable[[Slot], None]) -> None:
        for move in moves:
            self.plan.host.log(move.description)
            with self.plan.timed("checkpoint"):
                _attempt(move.slot, partial(begin, move.slot))
            _attempt(move.slot, move.withdraw)
        for move in moves:
            _attempt(move.slot, move.stop)
        if self.meanwhile:
            with gate("driver"):
                self.meanwhile()
        for move in moves:
            _attempt(move.slot, move.bring_back)


def in_waves(slots: Mapping[HostPlan, Sequence[Slot]]) -> list[list[HostPlan]]:
    """Cut hosts into waves, group by group, as the services in `slots` allow."""
    groups: dict[str, list[HostPlan]] = {}
    for plan in slots:
        groups.setdefault(plan.group, []).append(plan)

    def cut(plans: list[HostPlan]) -> list[list[HostPlan]]:
        everyone = plans[0].run.file.fleet.groups[plans[0].group].hosts
        settings = [s.settings for plan in plans for s in slots[plan] if s.name in plan.services]
        return waves(plans, *sizes(settings or [Rollout()], len(everyone)))

    return side_by_side(map(cut, groups.values()))


def on_each(work: Callable[[HostPlan], object], plans: Iterable[HostPlan]) -> None:
    """All at once, on those that have not been lost. A failure is that host's alone."""

    def attempt(plan: HostPlan) -> None:
        try:
            work(plan)
        except Failure as failure:
            fail_host(plan, failure)

    if reachable := [plan for plan in plans if plan.host.name not in plan.run.lost]:
        reachable[0].run.each(attempt, reachable)


def at_door(door: Door, work: Callable[[], None]) -> None:
    def attempt(plan: HostPlan) -> None:
        with gate("gateway"):
            work()

    on_each(attempt, [door.plan])


def require_steady(slot: Slot, when: str) -> None:
    def look() -> None:
        if slot.has_exited:
            raise GateFailure("stability", f"the engine exited {when}.")

    _attempt(slot, look)


def fail_host(plan: HostPlan, failure: Failure) -> None:
    run = plan.run
    if isinstance(failure, LinkLost):
        run.lost.add(plan.host.name)
        for name in plan.services:
            plan.standing(name).state = "unreachable"
        plan.fail(f"{failure} Run again to finish what was begun.")
        return
    if isinstance(failure, GateFailure):
        run.gates.setdefault(plan.host.name, failure.gate)
    plan.fail(failure)


def _attempt(slot: Slot, work: Callable[[], None]) -> None:
    try:
        with gate("switch"):
            work()
    except GateFailure as failure:
        notes = _after_failure(slot, failure)
        raise GateFailure(failure.gate, f"{slot.name}: {failure}{notes}") from None


def _after_failure(slot: Slot, failure: GateFailure) -> str:
    """Fetch the evidence while the host still has it."""
    standing, notes = slot.standing, []
    never_came_up = standing.state == "starting"
    standing.state, standing.gate = "failed", failure.gate
    with suppress(Failure):
        slot.note("failed", f"gate {failure.gate}")
    with suppress(Failure):
        keep_failure(slot.plan, slot.name)
    with suppress(Failure):
        bring_evidence(slot.plan, slot.name)
        notes.append(f"Its full log is under {standing.results}.")
    if never_came_up:
        # Or it would load the model again and again, for nothing.
        with suppress(Failure):
            slot.call("stop")
            slot.restarts = None
    return "\n" + " ".join(notes) if notes else ""
