"""The state of one replica or gateway, for `status` and its live table."""

from inferfleet.plan.host.survey import ObservedGateway, ObservedReplica, ObservedService, Survey
from inferfleet.results.terminal.status import WatchdogStatus


def replica_state(seen: ObservedService, replica: ObservedReplica) -> str:
    """One replica's, which need not be that of the others."""
    return seen.state if seen.stopped else seen.model_copy(update={"replicas": [replica]}).state


def watchdog_status(replica: ObservedReplica) -> WatchdogStatus | None:
    if not (said := replica.watchdog):
        return None
    counts = (said.get("hangs", 0), said.get("restarts", 0))
    return WatchdogStatus(replica.verdict, said.get("detail"), *counts)


def gateway_state(host: Survey, name: str) -> tuple[str, int, int]:
    """With how many of its replicas are up, and how many it has."""
    seen = host.gateways.get(name) or ObservedGateway()
    up = sum(status.startswith("UP") for status in seen.servers.values())
    state = "serving" if 0 < up == len(seen.servers) else "degraded" if up else "no replicas"
    if not seen.running:
        state = "down" if seen.enabled else "stopped" if seen.record else "not installed"
    return state, up, len(seen.servers)
