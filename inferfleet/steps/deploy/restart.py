"""Starts a release that has passed before. The step of restart goes by what the hosts hold."""

from collections.abc import Callable
from dataclasses import dataclass

from pyinfra.api.operation import OperationMeta

from inferfleet.accelerators.base import listed
from inferfleet.agent.service import secret_names
from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint, ObservedService
from inferfleet.plan.software.versions import Versions
from inferfleet.probe.layout import LAST, OPEN
from inferfleet.probe.records import hosts_in
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.deploy.coordinator import coordinate
from inferfleet.steps.deploy.host_update import HostUpdate, ServiceAction
from inferfleet.steps.resolve.servers import require_hosts, unfit_cards
from inferfleet.steps.service.control import ServiceControl, control_of
from inferfleet.steps.service.hangs import look_for_hangs


@dataclass(frozen=True)
class Restart(ServiceAction):
    """Starts a release that has passed before: an earlier one or, with no `goal`, the same."""

    place: ServiceControl
    goal: Checkpoint | None = None
    swaps_driver: bool = False

    @property
    def control(self) -> ServiceControl:
        return self.place

    @property
    def is_there(self) -> bool:
        """As after a rollback that was cut short."""
        control, goal, seen = self.control, self.goal, self.control.seen
        if not goal or self.swaps_driver or seen.manifest.get("rank") != goal.manifest.get("rank"):
            return False
        plans = [control.plan, *control.plan.plans_of(hosts_in(goal.manifest))]
        ranks = (plan.seen.service(control.name) for plan in plans)
        is_well = all(one.proof and one.answers for one in ranks)
        return is_well and seen.current == goal.release and not goal.was_moved(seen)

    @property
    def interrupts(self) -> bool:
        return not self.is_there and super().interrupts

    @property
    def goal_versions(self) -> Versions:
        return (self.goal or self.control.seen).versions

    @property
    def description(self) -> str:
        name, current = self.control.name, self.control.seen.current
        if not self.goal:
            return f"restart release {current} of {name}"
        if self.is_there:
            return f"keep release {current} of {name}"
        driver = f" on driver {self.goal.driver}" if self.swaps_driver else ""
        return f"take {name} from release {current} back to {self.goal.release}{driver}"

    def withdraw(self) -> None:
        if not self.is_there:
            self.control.drain()

    def stop(self) -> None:
        if not self.is_there:
            self.control.halt(for_good=self.swaps_driver)

    def start(self) -> None:
        control, target = self.control, self.goal or self.control.checkpoint
        assert target, "an update opens the checkpoint first"
        if not self.is_there:
            control.await_room(target.manifest)
            # A goal that was open has been closed by now.
            which = (LAST if self.goal.which == OPEN else self.goal.which) if self.goal else OPEN
            control.start_from(target, which)
            control.check_key(target)
            control.note("rolled back" if self.goal else "restarted")
        control.enable()


def restart(plan: HostPlan) -> OperationMeta:
    """Start each service's release again, in waves, and verify it."""
    run = plan.run
    run.pursue("restart")
    run.call_once(refuse_faults, run, _check_restart)
    if not run.is_set("now"):
        run.call_once(lambda: look_for_hangs(run, is_kept=lambda plan, name: False))
    return coordinate(plan, "Restart", "restart", _restart_update)


def _restart_update(plan: HostPlan) -> HostUpdate:
    return HostUpdate(plan, [Restart(control_of(plan, name)) for name in plan.services])


def refuse_faults(run: Run, check: Callable[[HostPlan], None]) -> None:
    def examine(plan: HostPlan) -> None:
        with plan.or_fail():
            check(plan)

    require_hosts(run)
    run.each(examine, run.plans.values())
    if run.failures:
        raise PreflightError("")


def _check_restart(plan: HostPlan) -> None:
    for name in plan.services:
        seen = plan.seen.service(name)
        require_no_batch(name, seen)
        if seen.before and seen.before.kind != "restart":
            raise Failure(f"a rollout of {name} was cut short. Finish it with serve or rollback.")
        if not seen.before and (damage := plan.seen.damage(name)):
            raise Failure(f"{name} has a damaged file: {damage[0]}. Run serve, which repairs it.")
        if not (seen.proof or (seen.before and seen.before.proof)):
            raise Failure(f"{name} has not passed its gates here. Run serve.")
        if unfit := listed(unfit_cards(plan, seen.manifest)):
            raise Failure(f"{name} is on card {unfit}, which is failed or skipped. Run serve.")
        for host in (host for host in hosts_in(seen.manifest) if not _takes_part(plan, host, name)):
            raise Failure(f"{name} is one replica with {host}, which is not restarted. Run serve.")
        if not seen.before:
            plan.agent.remote(secret_names.require_secrets)(name=name)


def _takes_part(plan: HostPlan, host: str, name: str) -> bool:
    """Whether that host is in the run, and has the service with the same partners."""
    hosts = hosts_in(plan.seen.service(name).manifest)
    return any(
        name in other.services and hosts_in(other.seen.service(name).manifest) == hosts
        for other in plan.plans_of([host])
    )


def require_no_batch(name: str, seen: ObservedService) -> None:
    if seen.paused_by:
        raise Failure(f"{seen.paused_by} has paused {name}. Wait until it has ended.")
