"""The steps of drain and undrain."""

from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.host import maintenance
from inferfleet.probe.layout import WHOLE_HOST
from inferfleet.steps.context.operations import Change, apply
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.gateway.discovery import gateways
from inferfleet.steps.service.control import control_of
from inferfleet.steps.service.lifecycle import draining, our_services, stopping


def drain(plan: HostPlan) -> OperationMeta:
    """Mark the host as drained, let its requests end, and stop its services."""
    run = plan.run
    run.pursue("drain")
    run.call_once(_check_drain, run)
    names, reason = run.chosen_services or [WHOLE_HOST], run.data["reason"]
    if plan.gateways:
        plan.warn(f"Its gateway of {', '.join(plan.gateways)} keeps running. A reboot stops that.")
    # First, so that a drain which is cut short is not undone by the next serve.
    mark = partial(plan.agent.remote(maintenance.mark_drained), names, reason)
    ours = our_services(plan, "drains")
    stops = [change for name in ours for change in stopping(plan, name, "drained")]
    return apply(plan, "Drain", [Change("mark it as drained", mark), *draining(plan, ours), *stops])


def begin_undrain(plan: HostPlan) -> None:
    """Have the steps of serve that follow act on the drained hosts, and on no others."""
    plan.run.undrains = True
    plan.run.call_once(_check_undrain, plan.run)


def end_undrain(plan: HostPlan) -> OperationMeta:
    """Take the mark away. Only a host that has passed its gates gets this far."""

    def unmark() -> None:
        plan.agent.remote(maintenance.unmark_drained)(_marks(plan))
        for name in plan.services:
            control_of(plan, name).note("undrained")

    return apply(plan, "Undrain", [Change("take its mark away", unmark)] if _marks(plan) else [])


def _marks(plan: HostPlan) -> list[str]:
    ours = {WHOLE_HOST, *plan.listed, *plan.owned.services}
    return [name for name in plan.seen.drained if name in ours and plan.acts_on(name)]


def _check_drain(run: Run) -> None:
    if not run.options["limit"]:
        raise PreflightError("Name the hosts to drain, with --limit HOST.")
    if not run.data.get("reason", "").strip():
        raise PreflightError("Say why, with --reason TEXT or, for pyinfra, --data reason=TEXT.")
    for name, gateway in gateways(run).items():
        members = gateway.record.hosts_of(name) if gateway.record else {}
        serving = {host for host, backend in members.items() if backend.admitted}
        if serving and serving <= run.plans.keys():
            run.warn([f"This drains the last host of {name}. Its gateway will answer with 503."])
    run.notes.append("To bring a host back: inferfleet undrain --limit HOST")


def _check_undrain(run: Run) -> None:
    for host, plan in run.plans.items():
        if host in run.file.fleet.out:
            raise PreflightError(f"The fleet file has {host} as out. Remove that key first.")
        if run.chosen_services and WHOLE_HOST in plan.seen.drained:
            raise PreflightError(f"All of {host} is drained. Leave out --service.")
    if not any(map(_marks, run.plans.values())):
        run.warn(["None of these hosts is drained."])
