"""vLLM across hosts, with its own multiprocessing back end and no Ray."""

from typing import Any

from inferfleet.engines import parallel, settings
from inferfleet.engines.base import Placement
from inferfleet.engines.flags import FlagSet
from inferfleet.errors import SettingError
from inferfleet.fleet import Service

_PORT_FLAGS = ("--master-port", "--data-parallel-rpc-port")
# With --nnodes it works these out itself: engine/arg_utils.py, create_engine_config.
_BY_HAND = (
    *("--nnodes", "--node-rank", "--master-addr", "--data-parallel-address"),
    *("--data-parallel-rank", "--data-parallel-start-rank", "--data-parallel-size-local"),
    *("--data-parallel-external-lb", "--data-parallel-hybrid-lb"),
    "--data-parallel-multi-port-external-lb",
)


def check(service: Service, known: FlagSet, given: settings.Flags) -> None:
    if given.get("--pipeline-parallel-size") and (service.pipeline_parallel or service.spans_hosts):
        message = "set the service's pipeline_parallel in place of this flag."
        raise SettingError(message, "args", "--pipeline-parallel-size")
    if not service.spans_hosts:
        if (settings.count(given, "--nnodes") or 1) > 1:
            raise SettingError(parallel.BY_HAND, "args", "--nnodes")
        return
    parallel.refuse_by_hand(given, _BY_HAND)
    if "--nnodes" not in known:
        message = "vLLM spans hosts without Ray from 0.11.1 on. Use a newer one."
        raise SettingError(message, "hosts_per_replica")
    copies, hosts = settings.count(given, "--data-parallel-size") or 1, service.hosts_per_replica
    if copies % hosts and hosts % copies:
        # config/parallel.py, nnodes_within_dp.
        message = f"vLLM cannot lay {copies} copies over {hosts} hosts. Let one divide the other."
        raise SettingError(message, "args", "--data-parallel-size")
    for flag in ("--distributed-executor-backend", "--data-parallel-backend"):
        if given.get(flag) not in (None, "mp"):
            raise SettingError("across hosts, vLLM runs on mp. Remove this flag.", "args", flag)


def ports(service: Service, placement: Placement, given: settings.Flags) -> dict[str, int]:
    if not placement.rank:
        return {}
    has_copies = (settings.count(given, "--data-parallel-size") or 1) > 1
    return settings.internal_ports(service, placement, _PORT_FLAGS[: 1 + has_copies], given)


def flags(placement: Placement) -> dict[str, Any]:
    if not (rank := placement.rank):
        return {}
    own = {"--nnodes": len(rank.hosts), "--node-rank": rank.index, "--master-addr": rank.head}
    # A worker has no API, and refuses to start with a count of API servers.
    return own | ({"--headless": True, "--api-server-count": None} if rank.index else {})
