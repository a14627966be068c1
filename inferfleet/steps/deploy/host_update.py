"""One host's part of a rollout: each of its services is drained, stopped and started."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.fleet import Rollout
from inferfleet.plan.rollout.waves import side_by_side, sizes, waves
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl, control_of
from inferfleet.steps.service.evidence import fetch_evidence, keep_failure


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
        return any(replica.answers for replica in seen.replicas) and not is_cut_short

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

    def take(self, begin: Callable[[ServiceControl], None]) -> None:
        """One after another, so that none is measured while another loads. Stops at a failure."""
        controls = {name: control_of(self.plan, name) for name in self.plan.services}
        controls |= {action.control.name: action.control for action in self.actions}
        try:
            for control in controls.values():
                control.watch()
            if self.meanwhile:
                self._make(self.actions, begin)
            else:
                for action in self.actions:
                    self._make([action], begin)
            # A service that starts can take the memory of one that was fine a moment ago.
            if len(controls) > 1:
                for control in controls.values():
                    require_steady(control, "while another service started")
        except Failure as failure:
            fail_host(self.plan, failure)

    def _make(
        self, actions: Sequence[ServiceAction], begin: Callable[[ServiceControl], None]
    ) -> None:
        for action in actions:
            self.plan.host.log(action.description)
            with self.plan.timed("checkpoint"):
                _attempt(action.control, partial(begin, action.control))
            _attempt(action.control, action.withdraw)
        for action in actions:
            _attempt(action.control, action.stop)
        if self.meanwhile:
            with gate("driver"):
                self.meanwhile()
        for action in actions:
            _attempt(action.control, action.start)


def in_waves(controls: Mapping[HostPlan, Sequence[ServiceControl]]) -> list[list[HostPlan]]:
    """Cut hosts into waves, group by group, as the services in `controls` allow."""
    groups: dict[str, list[HostPlan]] = {}
    for plan in controls:
        groups.setdefault(plan.group, []).append(plan)

    def cut(plans: list[HostPlan]) -> list[list[HostPlan]]:
        everyone = plans[0].run.file.fleet.groups[plans[0].group].hosts
        settings = [s.settings for plan in plans for s in controls[plan] if s.name in plan.services]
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


def on_gateway(gateway: GatewayController, work: Callable[[], None]) -> None:
    def attempt(plan: HostPlan) -> None:
        with gate("gateway"):
            work()

    on_each(attempt, [gateway.plan])


def require_steady(control: ServiceControl, when: str) -> None:
    def look() -> None:
        if control.has_exited:
            raise GateFailure("stability", f"the engine exited {when}.")

    _attempt(control, look)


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


def _attempt(control: ServiceControl, work: Callable[[], None]) -> None:
    try:
        with gate("switch"):
            work()
    except GateFailure as failure:
        notes = _after_failure(control, failure)
        raise GateFailure(failure.gate, f"{control.name}: {failure}{notes}") from None


def _after_failure(control: ServiceControl, failure: GateFailure) -> str:
    """Fetch the evidence while the host still has it."""
    result, notes = control.result, []
    never_came_up = result.state == "starting"
    result.state, result.gate = "failed", failure.gate
    with suppress(Failure):
        control.note("failed", f"gate {failure.gate}")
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
