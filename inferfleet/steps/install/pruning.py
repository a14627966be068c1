"""Frees the room of old releases, once the new ones have passed."""

import re

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.storage import caches, pruning
from inferfleet.errors import Failure
from inferfleet.steps.context.operations import Action, add_operation, announce
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.connection import ConnectionLost

# Begins the name of a compile cache on its way between hosts.
PACK_PREFIX = "compiled-"


def prune(plan: HostPlan) -> OperationMeta:
    """Keep each service's current and kept releases, with all that these need."""
    will_switch = any(server.deployment.start_reason for server in servers(plan))
    has_old = any(server.deployment.seen.current for server in servers(plan))
    is_due = bool(plan.seen.leftovers and plan.services) or (will_switch and has_old)
    if is_due:
        announce(plan, ["delete what neither the new release nor a kept one needs"])

    def actions() -> list[Action]:
        has_pack = any(item.startswith(PACK_PREFIX) for item in plan.seen.stores[caches.STORE])
        return [lambda: _prune(plan)] if is_due or (has_pack and plan.services) else []

    return add_operation(plan, "Prune", actions)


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
    if named := [item for item in deleted if not re.search(f"/proofs/|/{PACK_PREFIX}", item)]:
        plan.host.log(f"deleted {', '.join(named)}")
