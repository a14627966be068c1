"""FastDeploy across hosts: one command on each, with every layer split over all the cards."""

from collections.abc import Iterator
from typing import Any

from inferfleet.engines import parallel
from inferfleet.engines.base import Placement
from inferfleet.engines.flags import FlagSet
from inferfleet.engines.settings import Flags
from inferfleet.errors import SettingError, SettingWarning

# config.py, max_chips_per_node.
CARDS = 8
_GRAPHS = "--graph-optimization-config"
# Its guide, docs/features/multi-node_deployment.md, requires these and no CUDA graphs.
_REQUIRED = {"--enable-prefix-caching": False, "--disable-custom-all-reduce": True}


def flags(placement: Placement, so_far: Flags) -> dict[str, Any]:
    if not (rank := placement.rank):
        return {}
    parallel.refuse_by_hand(so_far, ["--ips"])
    if placement.hardware.cards and len(placement.cards) != CARDS:
        message = f"across hosts, FastDeploy takes {CARDS} cards on each. Use vllm or sglang."
        raise SettingError(message, "hosts_per_replica")
    if rank.named_address not in (None, rank.address):
        # utils.py, get_host_ip.
        cause = f"FastDeploy finds its rank by the host's own name, which is {rank.named_address}."
        advice = f"Give that name the address {rank.address} in /etc/hosts."
        raise SettingError(f"{cause} {advice}", "hosts_per_replica")
    graphs = {"use_cudagraph": False, **(so_far.get(_GRAPHS) or {})}
    required = {flag: so_far.get(flag, value) for flag, value in _REQUIRED.items()}
    own = {"--tensor-parallel-size": CARDS * len(rank.hosts), "--ips": list(rank.addresses)}
    return {**required, _GRAPHS: graphs, **own}


def warnings(placement: Placement, known: FlagSet, flags: Flags) -> Iterator[SettingWarning]:
    if not placement.rank:
        return
    unsupported = [flag for flag, value in _REQUIRED.items() if flags[flag] != value]
    for flag in unsupported + [_GRAPHS] * bool(flags[_GRAPHS]["use_cudagraph"]):
        yield ("args", flag), "FastDeploy does not support this across hosts. Remove it."
    if known.version >= (2, 5):
        # engine/args_utils.py, post_init_all_ports.
        cause = f"the source of {known.title} refuses to split a layer across hosts."
        yield ("hosts_per_replica",), f"{cause} If it does not start, use 2.4."
