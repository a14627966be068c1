"""The steps of status, stop and remove."""

from functools import partial

from pyinfra import logger
from pyinfra.api.operation import OperationMeta

from inferfleet.steps.changes import Change, apply
from inferfleet.steps.run import HostPlan


def require_serving(plan: HostPlan) -> None:
    """Make the run fail unless each of the host's services answers, with a proved release."""
    plan.run.pursue("report status")
    states = {name: plan.standing(name).state for name in plan.services}
    if wrong := [f"{name} is {state}" for name, state in states.items() if state != "serving"]:
        plan.fail(", ".join(wrong) + ".")


def stop(plan: HostPlan) -> OperationMeta:
    """Stop this fleet's services, and keep them from starting at boot."""
    plan.run.pursue("stop")
    changes = [
        Change(f"stop {name}", partial(_end, plan, "stop", name, "stopped"))
        for name in _our_services(plan)
        # A batch's job may be at work, or have a service paused, while its engine is not up.
        if not plan.seen.service(name).stopped or plan.seen.service(name).is_batch
    ]
    return apply(plan, "Stop services", changes)


def remove(plan: HostPlan) -> OperationMeta:
    """Remove this fleet's services and, unless another fleet's remain, all that they share."""
    plan.run.pursue("remove")
    ours = _our_services(plan)
    changes = [
        Change(f"remove {name}", partial(_end, plan, "remove", name, "removed")) for name in ours
    ]
    if plan.seen.installed and len(ours) == len(plan.seen.services):
        uninstall = partial(plan.agent.call, "uninstall")
        changes.append(Change(f"delete {plan.seen.root}, with its runtimes and models", uninstall))
    return apply(plan, "Remove services", changes)


def _our_services(plan: HostPlan) -> list[str]:
    """Those that the fleet file names, and those that it named when they were deployed."""
    ours = []
    for name, seen in plan.seen.services.items():
        if name in plan.services or seen.fleet in (None, plan.run.origin):
            ours.append(name)
        else:
            logger.warning(f"{plan.host.print_prefix}Leaving {name}, which is from {seen.fleet}")
    return ours


def _end(plan: HostPlan, verb: str, name: str, state: str) -> None:
    plan.agent.call(verb, name=name)
    plan.standing(name).state = state
