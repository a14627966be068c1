"""Shortens a start: with what another host has compiled, and with the weights in memory.

Both only save time, so a failure here fails no host.
"""

import base64
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from inferfleet.accelerators import ACCELERATORS
from inferfleet.agent.storage import caches, page_cache
from inferfleet.errors import Failure, counted
from inferfleet.plan.ids import content_id
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.context.server import Server
from inferfleet.steps.install.distribution import deliver
from inferfleet.steps.install.pruning import PACK_PREFIX
from inferfleet.steps.install.transfer import Artifact
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.connection import ConnectionLost


def receive_cache(server: Server) -> None:
    """From a host that has passed with the same release, on the same cards and driver."""
    plan, spec, run = server.plan, server.deployment.spec, server.plan.run
    if not (server.service.rollout.share_caches and (holder := _holder(server))):
        return
    item = PACK_PREFIX + content_id([_likeness(server), run.id])
    with _only_a_gain(server, "starts without another host's compile cache"):
        if item in plan.seen.stores[caches.STORE]:
            return
        if artifact := run.call_once(_pack, holder, item, key=item):
            with plan.timed("fetch the compile cache"):
                deliver(plan, server.name, artifact)
                plan.seen.stores[caches.STORE].append(item)
                added = plan.agent.remote(caches.unpack_cache)(item, spec.cache)
            server.log(f"got {counted(added, 'compiled file')} from another host")


def read_weights_ahead(server: Server) -> None:
    plan, spec = server.plan, server.deployment.spec
    # There the page cache takes memory from the cards.
    advice = ACCELERATORS[spec.hardware.kind].busy_advice(spec.hardware.model or "")
    if spec.hardware.shares_memory or advice:
        return
    with _only_a_gain(server, "reads no weights ahead"), plan.timed("read the weights ahead"):
        model = spec.model.location(plan.seen.layout)
        with plan.progress(f"{server.name}: reading the weights ahead"):
            plan.agent.remote(page_cache.read_ahead)([model])


@contextmanager
def _only_a_gain(server: Server, loss: str) -> Iterator[None]:
    try:
        yield
    except ConnectionLost:
        raise
    except Failure as failure:
        server.warn(f"{loss}: {failure}")


def _likeness(server: Server) -> list[object]:
    """The cache's name covers the runtime, the driver and the card. Caches hold their own paths."""
    deployment, machine = server.deployment, server.plan.seen.machine
    system = [machine["arch"], machine["glibc"], not deployment.spec.cards and machine["cpu"]]
    system += [deployment.spec.rank.index] if deployment.spec.rank else []
    return [deployment.release.id, deployment.spec.cache, str(server.plan.seen.root), *system]


def _holder(server: Server) -> Server | None:
    def has_passed(other: Server) -> bool:
        result = other.result
        return result.state == "serving" and result.proof.get("key") == other.deployment.proof_key

    others = (one for plan in server.plan.run.plans.values() for one in servers(plan))
    passed = (
        one for one in others if one.name == server.name and one is not server and has_passed(one)
    )
    return next((one for one in passed if _likeness(one) == _likeness(server)), None)


def _pack(holder: Server, item: str) -> Artifact | None:
    plan = holder.plan
    with _blaming(plan):
        plan.agent.lock()
        entries = plan.agent.remote(caches.pack_cache)(
            holder.name, item, holder.deployment.spec.cache
        )
    if not entries:
        return None
    plan.seen.stores[caches.STORE].append(item)

    def locate(names: Sequence[str]) -> Mapping[str, Path]:
        return {caches.PACK: plan.run.call_once(_fetch, plan, item)}

    return Artifact(caches.STORE, item, entries, locate)


def _fetch(holder: HostPlan, item: str) -> Path:
    """For a host that can reach no other."""
    path = Path(_scratch(holder.run).name, item)
    with _blaming(holder), path.open("wb") as file:
        while page := holder.agent.remote(caches.read_pack)(item, file.tell()):
            file.write(base64.b64decode(page))
    return path


@cache
def _scratch(run: Run) -> tempfile.TemporaryDirectory[str]:
    """Deleted when the controller exits."""
    return tempfile.TemporaryDirectory(prefix="inferfleet-")


@contextmanager
def _blaming(holder: HostPlan) -> Iterator[None]:
    """Or the loss of the holder would pass for that of the host which is being updated."""
    try:
        yield
    except (Failure, OSError) as failure:
        raise Failure(f"{holder.host.name} could not give it: {failure}") from None
