"""Takes a fleet through its waves. All of that is one pyinfra operation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from pyinfra.api import Host, State
from pyinfra.api.operation import OperationMeta

from inferfleet.agent.background import launcher
from inferfleet.agent.host import history, reserve
from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.service.gateways import close_gateway, remove_gateway
from inferfleet.errors import Failure
from inferfleet.fleet import Rollout
from inferfleet.plan.host.survey import ObservedService
from inferfleet.plan.rollout.rollback import RollbackPlan, awaits_closing, ended, next_rollout
from inferfleet.plan.rollout.waves import waves
from inferfleet.probe.service.watchdog import GIVEN_UP, HUNG
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.operations import add_operation, announce
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.deploy import host_update
from inferfleet.steps.deploy.host_update import HostUpdate, on_each, on_gateway
from inferfleet.steps.deploy.revert_fleet import FleetRevert
from inferfleet.steps.deploy.unit_update import linked_by, update_unit
from inferfleet.steps.driver.upgrade import running_driver
from inferfleet.steps.gateway.discovery import controllers, dropped_gateways, undrained_gateway
from inferfleet.steps.quality.drift import warn_of_odd_hosts
from inferfleet.steps.service.control import ServiceControl, unfinished
from inferfleet.steps.service.ranks import units


def coordinate(
    plan: HostPlan,
    title: str,
    kind: str,
    update_of: Callable[[HostPlan], HostUpdate],
    undoes: RollbackPlan | None = None,
) -> OperationMeta:
    """Add the operation. `kind` is the playbook, and `undoes` is for a rollback."""
    run = plan.run

    def plan_rollout() -> Coordinator:
        updates = (update_of(run.plans[host]) for host in run.hosts if host in run.plans)
        coordinator = Coordinator(run, kind, {update.plan: update for update in updates}, undoes)
        coordinator.refuse_undrained()
        coordinator.announce()
        return coordinator

    fleet = run.call_once(plan_rollout)
    fleet.revise(update_of(plan))
    # pyinfra finishes an operation on all hosts before the next begins, so the first host to get
    # here can set the whole fleet going. Each then waits, and reports its own outcome.
    take_part = partial(run.call_once, fleet.drive, plan.host.state)
    added = add_operation(plan, title, lambda: [take_part] if plan in fleet.involved else [])
    fleet.enrol(plan.host)
    return added


@dataclass(eq=False)
class Coordinator:
    run: Run
    kind: str
    # In the fleet file's order.
    updates: dict[HostPlan, HostUpdate]
    undoes: RollbackPlan | None
    # pyinfra's name for the operation, which it derives from the line that adds it.
    operation: str | None = None

    def __post_init__(self) -> None:
        gateways = controllers(self.run) if self.run.serves else ()
        self.faults = {gateway: gateway.faults_by_host() for gateway in gateways}
        self.over = ended(one for plan in self.updates for one in plan.seen.services.values())
        self._find_involved()

    def revise(self, update: HostUpdate) -> None:
        """The first host plans every update, but a playbook may give each host steps of its own."""
        was_due = bool(self.updates[update.plan].actions)
        self.updates[update.plan] = update
        if bool(update.actions) != was_due:
            self._find_involved()

    def _find_involved(self) -> None:
        run, plans = self.run, list(self.updates)
        self.due = [plan for plan in plans if self.updates[plan].actions]
        busy = [plan for plan in plans if plan in self.due or unfinished(plan)]
        self.gateways = [
            gateway
            for gateway in controllers(run)
            if self.faults.get(gateway)
            or any(gateway.served.keys() & {*plan.services, *plan.dropped} for plan in busy)
        ]
        tidies = run.serves and not run.undrains
        self.dropped = {plan: dropped_gateways(plan) if tidies else [] for plan in plans}
        # A gateway's host may be outside the run, and then one of those behind it stands in.
        due = [(gateway, plan) for gateway, faults in self.faults.items() for plan in faults]
        stand_ins = {one: run.plans[min(one.routes or run.plans)] for one in self.faults}
        hosts = [plan if plan in plans else stand_ins[gateway] for gateway, plan in due]
        wanted = {*busy, *hosts}
        self.involved = [plan for plan in plans if plan in wanted or self.dropped[plan]]
        # A rerun goes on with the same rollout, so that one rollback undoes all of it.
        begun = (control.checkpoint for plan in busy for control in unfinished(plan))
        same = [one.rollout for one in begun if one and one.kind == self.kind]
        going = [rollout for rollout in same if (self.kind, rollout) not in self.over]
        self.id = self.undoes.rollout if self.undoes else min(going, default="")

    def enrol(self, host: Host) -> None:
        self.operation = self.operation or host.op_hash_order[-1]
        if self.operation != host.op_hash_order[-1]:
            raise PreflightError("Call roll_out once, from one line: it switches the whole fleet.")

    def refuse_undrained(self) -> None:
        """A service has one gateway that drains. That must not stand in a rollback's way."""
        actions = (action for plan in self.due for action in self.updates[plan].actions)
        for control in (action.control for action in actions if action.interrupts):
            name, host = control.name, control.plan.host.name
            if not self.undoes and (other := undrained_gateway(self.run, name, host)):
                raise PreflightError(
                    f"{name} cannot be drained on {host}, as {other} still sends it requests. "
                    "First run serve with only the gateway changed."
                )

    def announce(self) -> None:
        for gateway, faults in self.faults.items():
            for plan, (fault, *_) in faults.items():
                announce(plan, [f"set up the gateway of {gateway.name} ({fault})"])
        for plan, names in self.dropped.items():
            announce(plan, [f"remove the gateway of {name}" for name in names])
        for plan in (plan for plan in self.involved if plan not in self.due and unfinished(plan)):
            what = "undo" if self.undoes and self.undoes.is_cut_short else "finish"
            announce(plan, [f"{what} a rollout that was cut short"])
        planned = self._waves()
        self._warn_of_large_units()
        for number, wave in enumerate(planned, 1):
            when = f", in wave {number} of {len(planned)}" if len(planned) > 1 else ""
            for plan in wave:
                actions = self.updates[plan].actions
                announce(plan, [action.description + when for action in actions])
                if self.run.dry:
                    switches = [action.as_json() | {"wave": number} for action in actions]
                    self.run.switches[plan.host.name] = switches

    def drive(self, state: State) -> None:
        run = self.run
        run.worth_recording = True
        failed = [host.name for host in state.inventory if host in state.failed_hosts]
        if not (failed := [name for name in failed if name in run.plans]):
            self._prepare()
        if failed := failed or list(run.failures):
            for plan in self.involved:
                plan.fail(f"not switched, because {name_hosts(failed)} failed.")
            return
        if self.undoes and self.undoes.is_cut_short:
            FleetRevert(run, self.involved, self.due, on_demand=self.id).carry_out(self.gateways)
            return
        planned, revert = self._waves(), FleetRevert(run, self.involved, self.due)
        for number, wave in enumerate(planned, 1):
            run.clock.begin(f"wave {number}")
            if len(planned) > 1:
                hosts = name_hosts([plan.host.name for plan in wave])
                run.say(f"Wave {number} of {len(planned)}: {hosts}")
            run.each(partial(self._update_unit, revert), units(self._controls(wave)))
            # A release may pass its gates, and then fall at its first real request.
            on_each(_require_steady, [p for p in self.involved if p.host.name not in run.failures])
            if run.failures:
                run.clock.begin("go back")
                revert.carry_out(self.gateways)
                return
        run.clock.begin("close the rollout")
        self._finish()

    def _waves(self) -> list[list[HostPlan]]:
        """Hosts with nothing to protect go first, all at once: that only adds capacity."""
        busy = (u for u in units(self._controls(self.due)) if self._interrupts(u))
        serving = self._controls(plan for unit in busy for plan in unit)
        idle = [plan for plan in self.due if plan not in serving]
        return waves(idle) + host_update.in_waves(serving)

    def _warn_of_large_units(self) -> None:
        """As when a host is put into the list, and all after it get new partners."""
        updates = [self.updates[plan] for plan in self.due]
        for name in self.run.file.fleet.services:
            for unit in linked_by(name, updates):
                own = (
                    action for one in unit for action in one.actions if action.control.name == name
                )
                if (count := sum(action.interrupts for action in own)) > 1:
                    hosts = name_hosts([update.plan.host.name for update in unit])
                    text = f"{count} replicas of {name} stop at once, as {hosts} change partners."
                    self.run.warn([text])

    def _interrupts(self, unit: list[HostPlan]) -> bool:
        return any(self.updates[plan].interrupts for plan in unit)

    def _controls(self, plans: Iterable[HostPlan]) -> dict[HostPlan, list[ServiceControl]]:
        return {plan: [action.control for action in self.updates[plan].actions] for plan in plans}

    def _prepare(self) -> None:
        """Have every lock, and every gateway working, before the first host is touched."""
        # First, as a gateway may do without a host that has been lost since the survey.
        for gateway in (one for one in self.gateways if len(one.plans) > 1):
            on_gateway(gateway, gateway.lock)
        plans = dict.fromkeys(
            [*self.involved, *(plan for one in self.gateways for plan in one.plans)]
        )
        on_each(_claim, plans)
        if self.run.failures:
            return
        on_each(self._tidy, self.involved)
        clocks: list[float] = []
        on_each(partial(self._get_ready, clocks), plans)
        if self.run.failures:
            return
        if not (self.id or self.undoes):
            seen = (one for plan in self.updates for one in plan.seen.services.values())
            self.id = next_rollout(seen, clocks, self.run.id)
        for gateway in self.gateways:
            on_gateway(gateway, gateway.open)

    def _get_ready(self, clocks: list[float], plan: HostPlan) -> None:
        clocks.append(plan.agent.remote(history.read_clock)())
        if plan in self.due:
            plan.agent.remote(launcher.expect_jobs)()
        if not self.undoes:
            plan.agent.remote(reserve.keep_reserve)()

    def _update_unit(self, revert: FleetRevert, unit: list[HostPlan]) -> None:
        update_unit(
            [self.updates[plan] for plan in unit],
            lambda control: control.open(self.kind, self.id, running_driver(control.plan)),
        )
        # At once, as a release that has failed may be taking requests.
        if any(plan.host.name in self.run.failures for plan in unit):
            revert.revert_unit(unit)

    def _finish(self) -> None:
        for gateway in self.gateways:
            on_gateway(gateway, partial(gateway.settle, has_succeeded=True))
            if len(gateway.routing.keys) > 1:
                text = "accepts the old key while a host still has it."
                self.run.warn([f"The gateway of {gateway.name} {text}"])
        if self.run.serves:
            warn_of_odd_hosts(self.run, {name for plan in self.due for name in plan.services})
        on_each(self._close, self.involved)
        on_each(self._remove_gateways, self.involved)

    def _close(self, plan: HostPlan) -> None:
        for control in unfinished(plan):
            _close(control, (self.kind, self.id))

    def _tidy(self, plan: HostPlan) -> None:
        """Close what is left of a rollout that succeeded, so that a failure now cannot undo it."""
        for control in unfinished(plan):
            before = control.checkpoint
            assert before, "it is unfinished"
            are_rollbacks = before.kind == self.kind == "rollback"
            if awaits_closing(control.seen, self.over) and not are_rollbacks:
                _close(control, (before.kind, before.rollout))

    def _remove_gateways(self, plan: HostPlan) -> None:
        for name in self.dropped[plan]:
            plan.host.log(f"remove the gateway of {name}")
            plan.agent.remote(close_gateway)(name, Rollout().drain_timeout)
            plan.agent.remote(remove_gateway)(name=name)


def _claim(plan: HostPlan) -> None:
    """Take the lock, and see that the survey still holds."""

    def facts(seen: ObservedService) -> object:
        return seen.started, seen.stopped, seen.before and seen.before.rollout

    plan.agent.lock()
    plan.agent.persevere()
    now = survey_services(plan)
    changed = (facts(now.service(name)) != facts(plan.seen.service(name)) for name in plan.services)
    if plan.host.name in plan.run.plans and (any(changed) or now.drained != plan.seen.drained):
        raise Failure(OVERTAKEN)
    for name in plan.services if plan.host.name in plan.run.plans else ():
        # It would be stopped without a drain, and out of its wave.
        pairs = zip(plan.seen.service(name).replicas, now.service(name).replicas, strict=False)
        if any(then.verdict in (HUNG, GIVEN_UP) and then.pid != one.pid for then, one in pairs):
            raise Failure(f"the watchdog has restarted {name} since the survey. Run again.")
    plan.seen.gateways = now.gateways


def _close(control: ServiceControl, rollout: tuple[str, str]) -> None:
    before, result = control.checkpoint, control.result
    assert before, "it is unfinished"
    has_changed = before.has_changed(result.release, result.proof)
    if not has_changed and before.manifest.get("cards") != result.manifest.get("cards"):
        has_changed = before.was_moved(control.look())
    # A rollback leaves its mark even where it did nothing, so that a second does nothing.
    control.close(keep=has_changed or before.kind == "rollback", ended=rollout)


def _require_steady(plan: HostPlan) -> None:
    for control in unfinished(plan):
        host_update.require_steady(control, "after it had passed its gates")
