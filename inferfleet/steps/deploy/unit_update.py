"""Takes a unit through its update, phase by phase.

A unit is the hosts that share a replica. As a rule that is one host.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from inferfleet.errors import Failure
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.deploy.host_update import (
    HostUpdate,
    ServiceAction,
    after_failure,
    attempt_on,
    fail_host,
    on_each,
    require_steady,
)
from inferfleet.steps.service.control import ServiceControl, control_of
from inferfleet.steps.service.ranks import replicas, start_together, units


def update_unit(updates: Sequence[HostUpdate], begin: Callable[[ServiceControl], None]) -> None:
    """One service after another, so that none is measured while another loads.

    Stops at a failure on any of the hosts.
    """
    actions = [action for update in updates for action in update.actions]
    listed = (control_of(one.plan, name) for one in updates for name in one.plan.listed)
    controls = dict.fromkeys([*listed, *(action.control for action in actions)])
    if not _on_all(updates, lambda update: _watch(update.plan, controls)):
        return
    # What leaves goes first on every host, as the others may need its cards and ports.
    actions.sort(key=lambda action: action.goal_versions is not None)
    names = list(dict.fromkeys(action.control.name for action in actions))
    if any(update.meanwhile for update in updates):
        turns = [(updates, names)]
    else:
        turns = [(some, [name]) for name in names for some in linked_by(name, updates)]
    if not all(_switch(*turn, begin) for turn in turns):
        return
    # A service that starts can take the memory of one that was fine a moment ago.
    if len({control.name for control in controls}) > 1:
        _on_all(updates, lambda update: _require_all_steady(update.plan, controls))


def linked_by(name: str, updates: Sequence[HostUpdate]) -> list[Sequence[HostUpdate]]:
    """The units of one service alone. Hosts that only another service links take turns."""
    own = {one.plan: one for one in updates if any(a.control.name == name for a in one.actions)}
    found = units({plan: [control_of(plan, name)] for plan in own})
    return [[own[plan] for plan in unit] for unit in found]


def _switch(
    updates: Sequence[HostUpdate], names: list[str], begin: Callable[[ServiceControl], None]
) -> bool:
    """Every old rank has stopped before a new one starts."""

    def due(update: HostUpdate) -> list[ServiceAction]:
        return [action for action in update.actions if action.control.name in names]

    def prepare(update: HostUpdate) -> None:
        for action in due(update):
            action.prepare()

    def withdraw(update: HostUpdate) -> None:
        for action in due(update):
            update.plan.host.log(action.description)
            with update.plan.timed("checkpoint"):
                attempt_on(action.control, partial(begin, action.control))
            attempt_on(action.control, action.withdraw)

    def stop(update: HostUpdate) -> None:
        for action in due(update):
            attempt_on(action.control, action.stop)
        if update.meanwhile:
            with gate("driver"):
                update.meanwhile()

    if not all(_on_all(updates, phase) for phase in (prepare, withdraw, stop)):
        return False
    actions = {action.control: action for update in updates for action in due(update)}
    goals = {control: action.goal_hosts for control, action in actions.items()}
    for name in names:
        own = replicas({control: goal for control, goal in goals.items() if control.name == name})
        if not all(updates[0].plan.run.each(partial(_start_replica, actions), own)):
            return False
    return True


def _start_replica(
    actions: Mapping[ServiceControl, ServiceAction], ranks: list[ServiceControl]
) -> bool:
    failures: dict[ServiceControl, Failure] = {}

    def start(control: ServiceControl) -> bool:
        try:
            with gate("switch"):
                actions[control].start()
        except Failure as failure:
            failures[control] = failure
        return control not in failures

    if not start_together(ranks, start):
        # A worker that has ended is as a rule why its head has failed.
        culprit = next((one for one in ranks[1:] if one in failures), ranks[0])
        _fail_replica(ranks, culprit, failures[culprit])
    return not failures


def _fail_replica(ranks: list[ServiceControl], culprit: ServiceControl, failure: Failure) -> None:
    """The ranks are stopped together if they never came up, or else left together."""
    head, *workers = ranks
    is_over = (
        "starting" in (head.result.state, culprit.result.state) and head.result.state != "serving"
    )
    for control in (one for one in ranks if one.result.state in ("starting", "unproven")):
        control.result.state = "starting" if is_over else "unproven"
    logs = _worker_logs(workers) if culprit is head else ""
    gate_name = failure.gate if isinstance(failure, GateFailure) else "connection"
    for control in (one for one in ranks if one is not culprit):
        after_failure(control, gate_name)
    if isinstance(failure, GateFailure):
        notes = after_failure(culprit, gate_name)
        failure = GateFailure(gate_name, f"{culprit.name}: {failure}{logs}{notes}")
    fail_host(culprit.plan, failure)


def _worker_logs(workers: Sequence[ServiceControl]) -> str:
    logs = []
    for worker in workers:
        with suppress(Failure):
            logs.append(worker.explain(f"\nOn {worker.plan.host.name}, a worker of its replica:"))
    return "".join(logs)


def _on_all(updates: Sequence[HostUpdate], work: Callable[[HostUpdate], None]) -> bool:
    """Returns whether it has succeeded on every host."""
    by_plan = {update.plan: update for update in updates}
    on_each(lambda plan: work(by_plan[plan]), by_plan)
    return not any(plan.host.name in plan.run.failures for plan in by_plan)


def _watch(plan: HostPlan, controls: Iterable[ServiceControl]) -> None:
    for control in (control for control in controls if control.plan is plan):
        control.watch()


def _require_all_steady(plan: HostPlan, controls: Iterable[ServiceControl]) -> None:
    for control in (control for control in controls if control.plan is plan):
        require_steady(control, "while another service started")
