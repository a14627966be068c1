"""How SGLang's processes find each other, on one host or across several."""

from collections.abc import Iterator
from typing import Any

from inferfleet.engines import parallel, settings
from inferfleet.engines.base import Placement
from inferfleet.engines.sglang.options import attention_groups, card_groups
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service

RENDEZVOUS = "--dist-init-addr"
THREADS = "SGLANG_CPU_OMP_THREADS_BIND"
# Attention groups take these ports above the rendezvous: srt/server_args.py, PortArgs.
_DERIVED = (1, 2, 3, 4, 5, 6, 13)
# So a replica needs more than settings.internal_ports has for it. These blocks end below the
# watchdog's port, and their number is prime so that services on round ports get different ones.
_FIRST_PORT, _BLOCK, _BLOCKS = 12000, 14, 523


def check(service: Service, placement: Placement, given: settings.Flags) -> None:
    copies, groups = card_groups(service), attention_groups(service)
    if copies > 1 and (service.spans_hosts or groups > 1):
        where = "across hosts" if service.spans_hosts else "beside attention groups"
        message = f"SGLang runs no copies of a model {where}. Use attn-dp-size alone, or replicas."
        raise SettingError(message, "args", "--dp-size")
    if service.spans_hosts and given.get("--use-ray"):
        raise SettingError("inferfleet starts each rank. Remove this flag.", "args", "--use-ray")
    tensor = parallel.split(service, placement, copies).tensor
    # Cards that nothing has counted may be more.
    is_counted = service.tensor_parallel or placement.hardware.cards or not placement.cards
    if is_counted and tensor % groups:
        message = f"{groups} attention groups cannot share {tensor} cards. Set this to a multiple."
        raise SettingError(message, "tensor_parallel")


def ports(service: Service, placement: Placement, given: settings.Flags) -> dict[str, int]:
    """Left alone, attention groups take ports that overlap with those of the next replica."""
    named = ["--nccl-port"] if given.get("--nccl-port") else []
    found = settings.internal_ports(service, placement, named, given)
    first = _FIRST_PORT + placement.port % _BLOCKS * _BLOCK
    if attention_groups(service) > 1:
        return found | {RENDEZVOUS: first} | {f"{RENDEZVOUS} + {n}": first + n for n in _DERIVED}
    return found | ({RENDEZVOUS: first} if placement.rank else {})


def flags(placement: Placement, ports: dict[str, int]) -> dict[str, Any]:
    rank = placement.rank
    own: dict[str, Any] = {"--nccl-port": ports.get("--nccl-port")}
    if RENDEZVOUS in ports:
        own[RENDEZVOUS] = f"{rank.head if rank else '127.0.0.1'}:{ports[RENDEZVOUS]}"
    return own | ({"--nnodes": len(rank.hosts), "--node-rank": rank.index} if rank else {})


def warnings(service: Service, placement: Placement) -> Iterator[SettingWarning]:
    yield from parallel.warnings(service, placement)
    if placement.rank and not placement.cards and THREADS not in service.env:
        cause = "on the CPU, SGLang wants a NUMA node on each host for every rank of the replica."
        yield ("hosts_per_replica",), f"{cause} Name each host's cores in env.{THREADS}, as 0-15."
