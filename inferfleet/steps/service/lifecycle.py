"""The steps of stop and remove, and the one that requires a fleet to be serving."""

from functools import partial

from pyinfra import logger
from pyinfra.api.operation import OperationMeta

from inferfleet.agent.service import lifecycle
from inferfleet.agent.service.gateways import remove_gateway, stop_gateway
from inferfleet.errors import Failure
from inferfleet.plan.host.ownership import describe
from inferfleet.probe.records import hosts_in
from inferfleet.steps.context.operations import Change, apply
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.typed import ServiceHandler
from inferfleet.steps.service.control import ServiceControl, control_of


def require_serving(plan: HostPlan) -> None:
    """Make the run fail unless each of the host's services answers, with a verified release."""
    plan.run.pursue("report status")
    states = {name: plan.result(name).state for name in plan.services if plan.may_serve(name)}
    states |= {name: "another fleet's" for name in states if plan.owned.other_owner(name)}
    if wrong := [f"{name} is {state}" for name, state in states.items() if state != "serving"]:
        plan.fail(", ".join(wrong) + ".")


def adopt(plan: HostPlan) -> None:
    """Have the host record what the fleet has adopted. Any other change does that too."""
    run = plan.run
    # A gateway's host that --limit has left out gets no operation, so the first host sees to it.
    outsiders = run.outsiders if plan is next(iter(run.plans.values())) else []
    changes = []
    for place in (plan, *outsiders):
        services, gateways = place.owned.adoptions
        if names := [*services, *(f"the gateway of {name}" for name in gateways)]:
            text = f"adopt {', '.join(names)} into {describe(run.origin)}"
            changes.append(Change(text, place.agent.lock))
    if changes:
        apply(plan, "Adopt", changes)


def stop(plan: HostPlan) -> OperationMeta:
    """Drain and stop this fleet's services, and keep them from starting at boot."""
    plan.run.pursue("stop")
    ours = our_services(plan, "stops")
    # An operation of its own, so that no gateway stops while any host still has requests.
    apply(plan, "Drain services", draining(plan, ours))
    changes = [change for name in ours for change in stopping(plan, name)]
    up = [name for name in plan.owned.chosen_gateways if plan.seen.gateways[name].enabled]
    return apply(plan, "Stop services", _ending_gateways(plan, "stop", up) + changes)


def remove(plan: HostPlan) -> OperationMeta:
    """Remove this fleet's services and, unless another fleet's remain, all that they share."""
    plan.run.pursue("remove")
    ours, gateways = our_services(plan, "removes"), plan.owned.chosen_gateways
    apply(plan, "Drain services", draining(plan, ours))
    changes = _ending_gateways(plan, "remove", gateways) + [
        Change(f"remove {name}", partial(_end, plan, lifecycle.remove, name, "removed"))
        for name in ours
    ]
    is_all = (len(ours), len(gateways)) == (len(plan.seen.services), len(plan.seen.gateways))
    if plan.seen.installed and is_all:
        if plan.seen.drained:
            plan.warn(
                "This ends its drain too. Take it out of the fleet file, or serve installs it."
            )
        uninstall = plan.agent.remote(lifecycle.uninstall)
        changes.append(Change(f"delete {plan.seen.root}, with its runtimes and models", uninstall))
    return apply(plan, "Remove services", changes)


def draining(plan: HostPlan, names: list[str]) -> list[Change]:
    running = [name for name in names if plan.seen.service(name).ports]
    if plan.run.goal != "stop":
        # A stopped service may still be a member of its gateway.
        running += [n for n in names if n not in running and control_of(plan, n).gateway]
    controls = (control_of(plan, name) for name in running)
    servers = (control for control in controls if not control.seen.is_batch)
    return [Change(f"drain {one.name}", partial(_drain_replica, one)) for one in servers]


def _drain_replica(control: ServiceControl) -> None:
    """A worker waits for the requests of its head."""
    plan = control.plan
    heads = hosts_in(control.seen.manifest)[:1]
    head = next(iter(plan.plans_of(heads)), plan)
    if heads and heads[0] not in plan.run.plans and not control.seen.stopped:
        plan.warn(f"{control.name} is a rank of {heads[0]}, which is not in this run. Run serve.")
    plan.run.call_once(_drain, control_of(head, control.name))


def _drain(control: ServiceControl) -> None:
    run, gateway = control.plan.run, control.gateway
    try:
        if gateway:
            run.call_once(gateway.claim, key=gateway)
        control.drain()
        if gateway and run.goal != "stop":
            gateway.forget(control.plan.host.name, control.name)
    except ConnectionLost:
        raise
    except Failure as failure:
        # Nothing may stand in the way of a stop.
        if run.goal == "drain":
            raise
        control.plan.warn(f"{control.name} is not drained: {failure}")


def stopping(plan: HostPlan, name: str, event: str = "stopped") -> list[Change]:
    """Whatever the survey says: a damaged file can hide a running engine from it."""
    seen = plan.seen.service(name)
    # A batch's job may be at work, or have a service paused, while its engine is not up.
    if not seen.stopped or seen.is_batch:
        return [Change(f"stop {name}", partial(_end, plan, lifecycle.stop, name, event))]
    stop_again = partial(plan.agent.remote(lifecycle.stop), name)
    return [] if plan.run.dry else [Change(f"see that {name} is stopped", stop_again)]


def our_services(plan: HostPlan, verb: str) -> list[str]:
    """Those that the fleet file names, and those that it named when they were deployed."""
    ours = plan.owned.services
    for name in filter(plan.run.selects, plan.seen.services):
        if name in ours:
            plan.run.warn(plan.owned.replacing_warnings(name, verb))
        else:
            owner = describe(plan.seen.service(name).fleet).removeprefix("the fleet file ")
            logger.warning(f"{plan.host.print_prefix}Leaving {name}, which is from {owner}")
    return list(filter(plan.run.selects, ours))


def _ending_gateways(plan: HostPlan, verb: str, names: list[str]) -> list[Change]:
    end = plan.agent.remote(stop_gateway if verb == "stop" else remove_gateway)
    return [Change(f"{verb} the gateway of {name}", partial(end, name)) for name in names]


def _end(plan: HostPlan, end: ServiceHandler[[], None], name: str, state: str) -> None:
    plan.agent.remote(end)(name)
    plan.result(name).state = state
    control_of(plan, name).note(state, plan.run.data.get("reason"))
