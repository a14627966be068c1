"""Frees the room of old releases, once the new ones have passed."""

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.storage import pruning
from inferfleet.errors import Failure
from inferfleet.steps.context.operations import add_operation, announce
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.connection import ConnectionLost


def prune(plan: HostPlan) -> OperationMeta:
    """Keep each service's current and kept releases, with all that these need."""
    will_switch = any(server.deployment.start_reason for server in servers(plan))
    has_old = any(server.deployment.seen.current for server in servers(plan))
    is_due = bool(plan.seen.leftovers and plan.services) or (will_switch and has_old)
    if is_due:
        announce(plan, ["delete what neither the new release nor a kept one needs"])
    return add_operation(plan, "Prune", lambda: [lambda: _prune(plan)] if is_due else [])


def _prune(plan: HostPlan) -> None:
    plan.agent.lock()
    try:
        with plan.timed("prune"):
            deleted = plan.agent.remote(pruning.prune)(names=list(plan.services))
    except ConnectionLost:
        raise
    except Failure as failure:
        plan.warn(f"Could not delete old releases: {failure}")
        return
    if named := [item for item in deleted if "/proofs/" not in item]:
        plan.host.log(f"deleted {', '.join(named)}")
