"""The step of rollback. It goes by what the hosts hold, and needs no model or secret."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.accelerators.base import listed
from inferfleet.agent.service.checkpoints import check_return, require_key
from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint, ObservedService
from inferfleet.plan.rollout.rollback import RollbackPlan, clash, ended, plan_return, plan_rollback
from inferfleet.plan.software.versions import Versions
from inferfleet.plan.validate.host_problems import install_problems
from inferfleet.probe.layout import OPEN
from inferfleet.probe.records import hosts_in
from inferfleet.steps.context.operations import Change, apply
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.deploy.coordinator import coordinate
from inferfleet.steps.deploy.host_update import HostUpdate, ServiceAction
from inferfleet.steps.deploy.release_copy import ReleaseCopy, copy_for
from inferfleet.steps.deploy.restart import Restart, refuse_faults, require_no_batch
from inferfleet.steps.deploy.start import Decommission
from inferfleet.steps.driver.upgrade import driver_to_return_to, prepare_return
from inferfleet.steps.resolve.servers import unfit_cards
from inferfleet.steps.rpc.typed import ServiceHandler
from inferfleet.steps.service.control import ServiceControl, control_of, unfinished


@dataclass(frozen=True)
class _Join(ServiceAction):
    """For a host that never ran the earlier release. Without a copy of that, it is stopped."""

    copy: ReleaseCopy

    @property
    def _action(self) -> ServiceAction:
        if self.copy.goal:
            return Restart(self.control, self.copy.goal)
        return Decommission(self.control, "has no earlier release here")

    @property
    def control(self) -> ServiceControl:
        return self.copy.control

    @property
    def description(self) -> str:
        return self._action.description

    @property
    def goal_versions(self) -> Versions | None:
        return self._action.goal_versions

    def stop(self) -> None:
        self._action.stop()

    def start(self) -> None:
        self._action.start()


def roll_back(plan: HostPlan) -> OperationMeta:
    """Undo the newest rollout, or go to the release of --data to, in waves. Secrets stay."""
    run = plan.run
    run.pursue("roll back")
    rollback = run.call_once(_find_rollback, run)
    version = _old_driver(rollback, plan)
    fetch = Change(f"download driver {version}", partial(_driver_change, plan, version))
    apply(plan, "Stage the driver", [fetch] if version else [])
    copies = (copy_for(rollback, plan, name) for name in _lacking(rollback, plan))
    apply(plan, "Copy releases", [change for copy in copies for change in copy.changes])
    return coordinate(plan, "Roll back", "rollback", partial(_rollback_update, rollback), rollback)


def _rollback_update(rollback: RollbackPlan, plan: HostPlan) -> HostUpdate:
    goals, version = _goals(rollback, plan), _old_driver(rollback, plan)
    # A change of driver stops the host's other services too.
    bystanders = [name for name in plan.services if _is_bystander(plan.seen.service(name), version)]
    names = dict.fromkeys([*goals, *bystanders])
    for name, goal in goals.items():
        control_of(plan, name).goal_hosts = hosts_in(goal.manifest) if goal else ()
    actions = [
        _Join(copy_for(rollback, plan, name))
        if name in _lacking(rollback, plan)
        else Restart(control_of(plan, name), goals.get(name), bool(version))
        for name in names
    ]

    def meanwhile() -> None:
        if swap := _driver_change(plan, version):
            swap()

    # All stop before any starts, as one's earlier release may need the cards of another.
    return HostUpdate(plan, actions, meanwhile)


def _is_bystander(seen: ObservedService, version: str | None) -> bool:
    was_stopped_for_it = seen.before and seen.before.kind == "rollback" and seen.before.running
    return bool((version and not seen.stopped) or was_stopped_for_it)


def _goals(rollback: RollbackPlan, plan: HostPlan) -> dict[str, Checkpoint | None]:
    return {name: goal for (host, name), goal in rollback.goals.items() if host == plan.host.name}


def _lacking(rollback: RollbackPlan, plan: HostPlan) -> list[str]:
    return [name for name, goal in _goals(rollback, plan).items() if not goal]


def _old_driver(rollback: RollbackPlan, plan: HostPlan) -> str | None:
    """The one to go back to, if the host has another."""
    versions = (goal.driver for goal in _goals(rollback, plan).values() if goal)
    return next((version for version in versions if driver_to_return_to(plan, version)), None)


def _driver_change(plan: HostPlan, version: str | None) -> Callable[[], None] | None:
    return plan.run.call_once(prepare_return, plan, version, key=plan)


def _find_rollback(run: Run) -> RollbackPlan:
    wanted = [(host, name) for host, plan in run.plans.items() for name in plan.services]
    ours = [(host, one.name) for host, plan in run.plans.items() for one in unfinished(plan)]
    seen = {place: run.plans[place[0]].seen.service(place[1]) for place in (*wanted, *ours)}
    release = run.data.get("to")
    try:
        rollback = plan_return(seen, release) if release else plan_rollback(seen, wanted)
    except Failure as failure:
        raise PreflightError(str(failure)) from None
    refuse_faults(run, partial(_check_rollback, rollback))
    is_done = release or ("rollback", rollback.rollout) in ended(seen.values())
    stay = [f"{name} has no earlier release that has passed." for name in rollback.newcomers]
    if not (rollback.goals or rollback.is_cut_short or is_done):
        advice = "To undo the last rollout, undo the change in the fleet file and serve."
        raise PreflightError(" ".join([*(stay or ["There is no earlier release."]), advice]))
    run.warn(f"{text} It stays as it is." for text in stay)
    for (host, name), one in seen.items():
        is_handled = (host, name) in rollback.goals or (rollback.is_cut_short and one.before)
        if not (one.proof or one.stopped or is_handled):
            run.verdicts.append(
                f"{host}: {name} is not verified, and is not rolled back. Run serve."
            )
    if rollback.goals or rollback.is_cut_short:
        run.notes.append("Undo the change in the fleet file too, or serve will make it again.")
    elif release:
        run.notes.append(f"These hosts run release {release} already.")
    else:
        advice = "rollback --to RELEASE goes further back, and serve goes forward again."
        run.notes.append(f"The last rollout has been rolled back already. {advice}")
    return rollback


def _check_rollback(rollback: RollbackPlan, plan: HostPlan) -> None:
    goals = _goals(rollback, plan)
    for control in unfinished(plan):
        has_earlier = control.checkpoint and control.checkpoint.release
        # Once it has passed, clients count on its key.
        if rollback.is_cut_short and control.seen.proof and has_earlier:
            _require(control, require_key, OPEN)
    for name, goal in goals.items():
        seen = plan.seen.service(name)
        require_no_batch(name, seen)
        _require_whole_replicas(rollback, seen, name, goal)
        if not goal:
            _check_copy(rollback, plan, name)
            continue
        _require(control_of(plan, name), check_return, goal.which)
        if unfit := listed(unfit_cards(plan, goal.manifest)):
            cause = (
                f"release {goal.release} of {name} needs card {unfit}, which is failed or skipped."
            )
            raise Failure(
                f"{cause} Drain this host, or undo the change in the fleet file and serve."
            )
        if seen.manifest.get("gateway") and not goal.manifest.get("gateway"):
            plan.run.warn(
                [f"{name} returns to a release without a gateway. Its gateway will be empty."]
            )
        for other, holder in plan.seen.services.items():
            if other not in goals and (held := clash(goal, holder)):
                release = f"release {goal.release} of {name}"
                advice = f"Run stop --service {other} first."
                raise Failure(f'{release} needs {held}, which "{other}" has. {advice}')
    if old := driver_to_return_to(plan, _old_driver(rollback, plan)):
        for name in (name for name in plan.services if name not in goals):
            _require_whole_replicas(rollback, plan.seen.service(name), name, None)
        for problem in install_problems(old, plan.services):
            raise Failure(str(problem))


def _require_whole_replicas(
    rollback: RollbackPlan, seen: ObservedService, name: str, goal: Checkpoint | None
) -> None:
    """Both the replica that it leaves and the one that it returns to."""
    earlier = hosts_in(goal.manifest) if goal else []
    lacking = [host for host in hosts_in(seen.manifest) if (host, name) not in rollback.goals]
    for host in earlier:
        theirs = rollback.goals.get((host, name))
        is_alike = goal and theirs and theirs.revision == goal.revision
        lacking += [] if theirs and is_alike and hosts_in(theirs.manifest) == earlier else [host]
    if lacking:
        cause = f"{name} cannot go back without {lacking[0]}, of the same replica."
        raise Failure(f"{cause} Undo the change in the fleet file, and serve.")


def _check_copy(rollback: RollbackPlan, plan: HostPlan, name: str) -> None:
    """A host is stopped to end a bad release, but not to reach one that the operator has named."""
    copy, cause = copy_for(rollback, plan, name), "no other host has one that suits it."
    if not copy.goal and plan.run.data.get("to"):
        raise Failure(
            f"{name} does not keep that release here, and {cause} Drain or --exclude this host."
        )
    if not copy.goal:
        copy.give_up(cause)


def _require(control: ServiceControl, check: ServiceHandler[[str], None], which: str) -> None:
    try:
        control.remote(check)(which)
    except Failure as failure:
        advice = "Undo the change in the fleet file, and serve."
        raise Failure(f"{control.name}: {failure} {advice}") from None
