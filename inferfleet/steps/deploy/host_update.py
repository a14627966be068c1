"""One host's part of a rollout: each of its services is drained, stopped and started."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.fleet import Rollout
from inferfleet.plan.rollout.waves import most_careful, pool_of, side_by_side, sizes, waves
from inferfleet.plan.software.versions import Versions
from inferfleet.probe.records import hosts_in, is_worker
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl
from inferfleet.steps.service.evidence import fetch_evidence, keep_failure
from inferfleet.steps.service.ranks import units


class ServiceAction(ABC):
    """What a rollout has to do to one service on one host."""

    @property
    @abstractmethod
    def control(self) -> ServiceControl: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """Completes "will ..."."""

    @property
    def interrupts(self) -> bool:
        """Whether it takes something out of service. If not, it need not wait for a wave."""
        seen = self.control.seen
        is_cut_short = seen.before and not seen.proof
        takes_requests = any(one.answers for one in seen.replicas) and not is_worker(seen.manifest)
        return takes_requests and not is_cut_short

    @property
    def goal_versions(self) -> Versions | None:
        """What it leaves running."""
        return self.control.seen.versions

    @property
    def goal_hosts(self) -> list[str]:
        """Those of the replica that it leaves running, if that spans several."""
        return hosts_in(goal.manifest) if (goal := self.goal_versions) else []

    @property
    def changes(self) -> list[str]:
        goal = self.goal_versions
        return list(self.control.seen.versions.changes_to(goal)) if goal else []

    def as_json(self) -> dict[str, Any]:
        seen, goal = self.control.seen, self.goal_versions
        return {
            "service": self.control.name,
            "from": seen.versions.as_json() if seen.current else None,
            "to": goal and goal.as_json(),
            "changes": self.changes,
        }

    def prepare(self) -> None:  # noqa: B027
        """What shortens the start, done while the old release still serves."""

    def withdraw(self) -> None:
        self.control.drain()

    def stop(self) -> None:
        self.control.halt()

    @abstractmethod
    def start(self) -> None: ...


@dataclass(frozen=True)
class HostUpdate:
    plan: HostPlan
    actions: Sequence[ServiceAction]
    # Done while all of them are stopped, such as a change of driver.
    meanwhile: Callable[[], None] | None = None

    @property
    def interrupts(self) -> bool:
        return any(action.interrupts for action in self.actions)


def in_waves(controls: Mapping[HostPlan, Sequence[ServiceControl]]) -> list[list[HostPlan]]:
    """Cut hosts into waves, pool by pool, as the services in `controls` allow.

    The hosts of a unit count as one, and stay together.
    """
    if not controls:
        return []
    run = next(iter(controls)).run
    fleet, pools = run.file.fleet, dict[frozenset[str], list[list[HostPlan]]]()
    for unit in units(controls):
        pools.setdefault(pool_of(fleet, unit[0].group), []).append(unit)

    def in_service(name: str) -> int:
        plans = run.plans.items()
        drained = (host for host, plan in plans if plan.why_out(name) and plan not in controls)
        return sum(map({*fleet.out, *drained}.isdisjoint, fleet.replicas_of(name)))

    def cut(own: list[list[HostPlan]]) -> list[list[HostPlan]]:
        names = {s.name for plan in chain(*own) for s in controls[plan] if s.name in fleet.services}
        asked = [sizes([fleet.services[name].rollout], in_service(name)) for name in names]
        asked = asked or [sizes([Rollout()], len(fleet.groups[own[0][0].group].hosts))]
        return [list(chain(*wave)) for wave in waves(own, *most_careful(asked))]

    return side_by_side(map(cut, pools.values()))


def on_each(work: Callable[[HostPlan], object], plans: Iterable[HostPlan]) -> None:
    """All at once, on those that have not been lost. A failure is that host's alone."""

    def attempt(plan: HostPlan) -> None:
        try:
            work(plan)
        except Failure as failure:
            fail_host(plan, failure)

    if reachable := [plan for plan in plans if plan.host.name not in plan.run.lost]:
        reachable[0].run.each(attempt, reachable)


def on_gateway(gateway: GatewayController, work: Callable[[], None]) -> None:
    def attempt(plan: HostPlan) -> None:
        with gate("gateway"):
            work()

    on_each(attempt, [plan for plan in gateway.plans if plan.host.name not in plan.run.lost][:1])


def require_steady(control: ServiceControl, when: str) -> None:
    def look() -> None:
        if control.has_exited:
            raise GateFailure("stability", f"the engine exited {when}.")

    attempt_on(control, look)


def fail_host(plan: HostPlan, failure: Failure) -> None:
    run = plan.run
    if isinstance(failure, ConnectionLost):
        run.lost.add(plan.host.name)
        for name in plan.services:
            plan.result(name).state = "unreachable"
        plan.fail(f"{failure} Run again to finish what was begun.")
        return
    if isinstance(failure, GateFailure):
        run.gates.setdefault(plan.host.name, failure.gate)
    plan.fail(failure)


def attempt_on(control: ServiceControl, work: Callable[[], None]) -> None:
    try:
        with gate("switch"):
            work()
    except GateFailure as failure:
        notes = after_failure(control, failure.gate)
        raise GateFailure(failure.gate, f"{control.name}: {failure}{notes}") from None


def after_failure(control: ServiceControl, gate_name: str) -> str:
    """Fetch the evidence while the host still has it."""
    result, notes = control.result, []
    never_came_up = result.state == "starting"
    result.state, result.gate = "failed", gate_name
    with suppress(Failure):
        control.note("failed", f"gate {gate_name}")
    with suppress(Failure):
        keep_failure(control.plan, control.name)
    with suppress(Failure):
        fetch_evidence(control.plan, control.name)
        notes.append(f"Its full log is under {result.results}.")
    if never_came_up:
        # Or it would load the model again and again, for nothing.
        with suppress(Failure):
            control.remote(lifecycle.stop)()
            control.restarts = None
    return "\n" + " ".join(notes) if notes else ""
