"""Reverts a fleet after a failed gate, and accounts for every host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from inferfleet.plan.host.survey import ObservedService
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.deploy.host_update import in_waves, on_each, on_gateway
from inferfleet.steps.deploy.revert_host import HostRevert
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.install.integrity import look_for_damage
from inferfleet.steps.service.control import ServiceControl, unfinished
from inferfleet.steps.service.evidence import fetch_evidence
from inferfleet.steps.service.ranks import replicas, start_together, units


@dataclass(eq=False)
class FleetRevert:
    run: Run
    involved: list[HostPlan]
    # Those that were to be changed.
    due: list[HostPlan]
    # The rollout, if it is `rollback` that asks for this and no gate has failed.
    on_demand: str | None = None
    _undone: dict[HostPlan, HostRevert] = field(default_factory=dict)

    def revert_unit(self, unit: list[HostPlan]) -> None:
        if left := list(filter(self._is_left, unit)):
            for plan in left:
                self._undone[plan] = HostRevert(
                    plan, unfinished(plan), self._is_alone, self.on_demand
                )
            revert_together([self._undone[plan] for plan in left])

    def carry_out(self, gateways: list[GatewayController]) -> None:
        """Hosts that are out of service first. The others follow in waves."""
        run, culprits = self.run, list(self.run.failures)
        for name in dict.fromkeys(run.gates.values()):
            hosts = [host for host, failed in run.gates.items() if failed == name]
            run.verdicts.append(f'The rollout stopped at gate "{name}" on {name_hosts(hosts)}.')
        first = [p for p in self.involved if p.host.name in culprits or _is_out_of_service(p)]
        run.each(self.revert_unit, [u for u in _units(self.involved) if {*u} & {*first}])
        switched = {p: unfinished(p) for p in reversed(self.involved) if self._is_left(p)}
        for wave in in_waves(switched):
            run.each(self.revert_unit, _units(wave))
            # If the old release no longer starts on a sound host, going on would empty the fleet.
            if any(self._undone[plan].is_stuck and self._undone[plan].has_acted for plan in wave):
                break
        for gateway in gateways:
            on_gateway(gateway, partial(gateway.settle, has_succeeded=False))
        for plan in self.involved:
            self._account_for(plan, f"because {name_hosts(culprits)} failed.")
        # pyinfra gives a failed host no later step, so what did pass is fetched now.
        on_each(self._fetch_results, [p for p in self.involved if p.host.name in run.failures])
        on_each(look_for_damage, [p for p in self.involved if p.host.name in culprits])

    def _is_left(self, plan: HostPlan) -> bool:
        is_settled = plan in self._undone or plan.host.name in self.run.lost
        return not is_settled and bool(unfinished(plan))

    def _is_alone(self, control: ServiceControl) -> bool:
        """Whether the service's other hosts are left on a release from before this rollout."""
        name, plans = control.name, self.run.plans.values()
        others = [plan for plan in plans if name in plan.services and plan != control.plan]
        releases = {_old_release(plan.seen.service(name)) for plan in others}
        return bool(self.on_demand or releases - {None, control.result.release})

    def _account_for(self, plan: HostPlan, because: str) -> None:
        """Say what the host runs. It is a success only if it has what was asked for."""
        outcomes, host, undone = self.run.outcomes, plan.host.name, self._undone.get(plan)
        if host in self.run.lost:
            outcomes.setdefault(host, ["what it runs now is not known."])
        elif undone and undone.is_stuck:
            plan.fail("it could not be reverted.")
        elif undone and undone.has_acted and not self.on_demand:
            plan.fail(f"reverted, {because}")
        elif not undone and (controls := unfinished(plan)):
            plan.fail("not reverted, because the old release no longer passes on another host.")
            outcomes[host] = [f"{s.name} keeps release {s.result.release}." for s in controls]
        elif not undone and plan in self.due:
            plan.fail(f"not switched, {because}")
            running = (one for one in map(plan.result, plan.services) if one.release)
            outcomes[host] = [f"{s.service} is untouched, on release {s.release}." for s in running]

    def _fetch_results(self, plan: HostPlan) -> None:
        for result in map(plan.result, plan.services):
            if result.proof.get("run") == self.run.id and not result.results:
                fetch_evidence(plan, result.service)


def revert_together(reverts: Sequence[HostRevert]) -> None:
    """Hosts that share a replica. Every rank has stopped before any starts."""
    run, by_plan = reverts[0].plan.run, {one.plan: one for one in reverts}

    def on_all(phase: Callable[[HostRevert], object]) -> None:
        run.each(lambda revert: revert.attempt(phase), reverts)

    def finish(control: ServiceControl) -> bool:
        absent = run.lost | {one.plan.host.name for one in reverts if one.has_ended}
        return by_plan[control.plan].attempt(lambda revert: revert.finish(control, absent))

    def finish_replica(ranks: list[ServiceControl]) -> None:
        if not start_together(ranks, finish) and len(ranks) > 1:
            for control in ranks:
                by_plan[control.plan].call_off(control)

    on_all(HostRevert.choose)
    leaving = [control for one in reverts for control in one.leaving]
    on_all(lambda revert: revert.follow(leaving))
    on_all(HostRevert.withdraw)
    on_all(HostRevert.stop)
    going = (one for one in reverts if not one.has_ended)
    goals = {control: one.goal_hosts(control) for one in going for control in one.before}
    for name in dict.fromkeys(control.name for control in goals):
        own = {control: goal for control, goal in goals.items() if control.name == name}
        run.each(finish_replica, replicas(own))


def _units(plans: list[HostPlan]) -> list[list[HostPlan]]:
    return units({plan: unfinished(plan) for plan in plans})


def _is_out_of_service(plan: HostPlan) -> bool:
    return any(s.result.state != "serving" for s in unfinished(plan) if s.name in plan.services)


def _old_release(seen: ObservedService) -> str | None:
    if seen.before:
        return seen.before.release if seen.before.running else None
    return seen.current if seen.running else None
