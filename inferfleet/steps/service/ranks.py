"""Starts the ranks of one replica together, and finds the hosts that must go through it as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import gevent
from gevent.event import Event

from inferfleet.plan.rollout.waves import connected
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.service.control import ServiceControl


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
    head, passed = ranks[0], Event()
    for worker in ranks[1:]:
        worker.head_has_passed = passed
    tasks = {head.plan.run.spawn(start, control): control for control in ranks}
    try:
        for task in gevent.iwait(list(tasks)):
            if not head.plan.run.outcome(task):
                return False
            if tasks[task] is head:
                passed.set()
        return True
    finally:
        gevent.killall(list(tasks))
        for worker in ranks[1:]:
            worker.head_has_passed = None
