"""How a replica is split over its cards and hosts, and how those hosts find each other."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from inferfleet.engines.base import Placement
from inferfleet.engines.settings import Flags
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service

# For a host whose cards nothing has counted.
USUAL_CARDS = 8
BY_HAND = "inferfleet sets this for each host. Remove it, and set hosts_per_replica."

FAILURES = {
    r"Gloo connectFullMesh failed|Unable to find address for": (
        "its hosts do not reach each other. See the group's network, and GLOO_SOCKET_IFNAME."
    ),
    r"ibv_modify_qp failed|ibv_reg_mr\w* failed": (
        "an RDMA port is unusable. Choose the ports with NCCL_IB_HCA in env."
    ),
    r"client socket has timed out|waiting for clients\. \d+/\d+ clients joined": (
        "a rank has not joined the others. See the other hosts' logs."
    ),
}


class Split(NamedTuple):
    tensor: int
    pipeline: int


def stages(service: Service, groups: int, host_cards: int) -> int:
    """By default a layer is split within a host, and the pipeline takes the hosts that are left.

    `groups` is what `args` multiply the cards by, as data parallelism does.
    """
    if service.pipeline_parallel:
        return service.pipeline_parallel
    layer_hosts = math.ceil((service.tensor_parallel or 1) / (host_cards or USUAL_CARDS))
    left = max(1, service.hosts_per_replica // layer_hosts)
    return left // math.gcd(left, groups)


def split(service: Service, placement: Placement, groups: int = 1) -> Split:
    """Worked out from the cards that the replica got. On the CPU a host counts as one card."""
    hosts, tensor = service.hosts_per_replica, service.tensor_parallel
    if not (placement.cards or service.spans_hosts):
        return Split(1, 1)
    cards = (len(placement.cards) or 1) * hosts
    pipeline = stages(service, groups, USUAL_CARDS)
    if tensor and not service.pipeline_parallel:
        pipeline = max(1, cards // (tensor * groups))
    tensor = tensor or max(1, cards // (pipeline * groups))
    if not placement.cards and (wanted := tensor * pipeline * groups) != hosts:
        message = f"on the CPU a host runs one worker, and the parallel sizes ask for {wanted}."
        raise SettingError(f"{message} Make them equal.", "hosts_per_replica")
    return Split(tensor, pipeline)


def variables(placement: Placement) -> dict[str, str]:
    """Keeps the collectives on the replica's network. On one host that is the loopback."""
    rank, kind = placement.rank, placement.hardware.kind
    if not rank:
        return {"GLOO_SOCKET_IFNAME": "lo"} | (
            {"NCCL_SOCKET_IFNAME": "lo"} if kind == "nvidia" else {}
        )
    env = {"GLOO_SOCKET_IFNAME": rank.interface}
    if kind == "gaudi":
        env["HCCL_SOCKET_IFNAME"] = rank.interface
    if kind == "nvidia":
        # Without the =, NCCL takes eth1 to mean eth10 too. Gloo takes plain names only.
        env["NCCL_SOCKET_IFNAME"] = f"={rank.interface}"
    if kind == "nvidia" and rank.rdma:
        env["NCCL_IB_HCA"] = f"={','.join(rank.rdma)}"
        # So that its log says whether it has fallen back to TCP.
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    return env


def refuse_by_hand(given: Flags, flags: Iterable[str]) -> None:
    for flag in (flag for flag in flags if given.get(flag) not in (None, False)):
        raise SettingError(BY_HAND, "args", flag)


def warnings(service: Service, placement: Placement) -> Iterator[SettingWarning]:
    if placement.rank and placement.on_gaudi:
        cause = "a replica across Gaudi hosts is experimental: Intel has not validated it."
        yield ("hosts_per_replica",), f"{cause} Test it before you rely on it."
    if placement.rank and not service.watchdog:
        cause = "only the watchdog restarts all ranks when one has ended."
        yield ("watchdog",), f"{cause} Turn it on, or run inferfleet restart each time."
