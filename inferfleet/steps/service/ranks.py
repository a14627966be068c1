"""Starts the ranks of one replica together, and finds the hosts that must go through it as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import gevent

from inferfleet.plan.rollout.waves import connected
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.service.control import JointStart, ServiceControl


def units(controls: Mapping[HostPlan, Iterable[ServiceControl]]) -> list[list[HostPlan]]:
    """Hosts that share a replica of these services, before the rollout or after it."""
    links = {
        plan: plan.plans_of(host for control in own for host in control.linked_hosts)
        for plan, own in controls.items()
    }
    return connected(links)


def replicas(hosts: Mapping[ServiceControl, Sequence[str]]) -> list[list[ServiceControl]]:
    """Of one service, each head first. `hosts` are those of a control's replica, or none."""
    found: dict[tuple[str, ...], list[ServiceControl]] = {}
    for control, own in hosts.items():
        found.setdefault(tuple(own) or (control.plan.host.name,), []).append(control)
    return [
        sorted(ranks, key=lambda one: one.plan.host.name != head)
        for (head, *_), ranks in found.items()
    ]


def start_together(ranks: list[ServiceControl], start: Callable[[ServiceControl], bool]) -> bool:
    """`start` returns whether it has succeeded. The first failure calls off the other ranks.

    A head would wait in silence for a worker that has failed. A worker calls `await_head`.
    """
    if len(ranks) == 1:
        return start(ranks[0])
    run, joint, waiting = ranks[0].plan.run, JointStart(ranks[0]), set(ranks[1:])
    for control in ranks:
        control.joint_start = joint
    tasks = {run.spawn(start, control): control for control in ranks}
    try:
        for task in gevent.iwait(list(tasks)):
            if not run.outcome(task):
                return False
            waiting.discard(tasks[task])
            if tasks[task] is joint.head:
                joint.head_has_passed.set()
            if not waiting:
                joint.workers_have_passed.set()
        return True
    finally:
        gevent.killall(list(tasks))
        for control in ranks:
            control.joint_start = None
