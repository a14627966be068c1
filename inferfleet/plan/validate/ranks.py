"""Whether the hosts of one replica are alike. An engine checks little of this itself."""

from collections.abc import Iterator, Mapping

from inferfleet.errors import Problem, counted
from inferfleet.plan.host.survey import Fabric
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.probe.service.damage import some

FELL_BACK = (
    "NCCL has fallen back from RDMA to TCP, which is much slower. "
    "Install libibverbs beside the engine, and see NCCL_IB_HCA."
)
_TRAITS = {
    "cards": "Give a replica equal hosts, or set tensor_parallel.",
    "runtime": "Install the same on both, or let inferfleet install it.",
    "model": "Run lock, so that every host gets the same.",
}


def unlike_problems(head: ReleaseSpec, worker: ReleaseSpec) -> Iterator[Problem]:
    assert worker.rank
    theirs, ours = _traits(head), _traits(worker)
    for trait in (trait for trait in _TRAITS if ours[trait] != theirs[trait]):
        cause = f"{worker.name} has {ours[trait]} here, and {theirs[trait]} on its head"
        yield Problem("ranks", f"{cause}, {worker.rank.hosts[0]}.", _TRAITS[trait])


def weights_problem(
    worker: ReleaseSpec, theirs: Mapping[str, str], ours: Mapping[str, str]
) -> Problem | None:
    assert worker.rank
    if not (files := sorted({name for name, _ in theirs.items() ^ ours.items()})):
        return None
    cause = f"{some(files)} in {worker.model.folder} is not as on its head, {worker.rank.hosts[0]}."
    return Problem("weights", f"{cause} The replica would serve garbage.", "Copy it again.")


def fabric_problems(spec: ReleaseSpec, fabrics: Mapping[str, Fabric]) -> Iterator[Problem]:
    """All are warnings: TCP gets by with unequal MTUs, and without RDMA."""
    if len({one.mtu for one in fabrics.values()}) > 1:
        sizes = ", ".join(f"{one.mtu} on {host}" for host, one in fabrics.items())
        yield Problem("network", f"the MTU is {sizes}.", "Make them equal.", is_error=False)
    if spec.hardware.kind != "nvidia":
        return
    counts = {host: len(one.rdma) for host, one in fabrics.items()}
    needs = spec.usual_launches[0].needs
    if len({*counts.values()}) > 1:
        ports = ", ".join(f"{count} on {host}" for host, count in counts.items())
        cause = f"the active RDMA ports are {ports}, so NCCL may fail or fall back to TCP."
        yield Problem("network", cause, "See ibstat on those hosts.", is_error=False)
    elif not any(counts.values()) and needs and needs.shards > len(spec.cards[0]):
        cause = f"{spec.name} splits each layer across hosts with no active RDMA port."
        yield Problem("network", cause, "That is slow. Use a pipeline if you can.", is_error=False)


def _traits(spec: ReleaseSpec) -> dict[str, str]:
    environment, cards = spec.environment, len(spec.cards[0]) if spec.cards else 0
    version = environment.installed.version if environment.installed else None
    runtime = filter(None, [version, environment.id, environment.image])
    return {
        "cards": f"{cards} x {spec.hardware.model}" if cards else counted(0, "card"),
        "runtime": f"runtime {' '.join(runtime)}",
        # The id of a model on the hosts holds its files' times. Its content is compared instead.
        "model": "" if spec.model.folder else f"model {spec.model.id}",
    }
