"""Brings each server's figures, records, log and launch script into results/RUN/."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pyinfra.api.operation import OperationMeta

from inferfleet.results.service_result import Standing
from inferfleet.results.storage.folder import RESULTS, service_folder, summary_of, write_summary
from inferfleet.results.storage.receiver import Receiver
from inferfleet.steps.context.operations import Action, add_operation
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.connection import Link


def collect(plan: HostPlan) -> OperationMeta:
    """Fetch the results that this controller does not have yet."""
    candidates = servers(plan)

    def missing() -> Iterator[Action]:
        for server in candidates:
            # Before the rollout has run, pyinfra is only asking whether there will be anything.
            coming = not plan.host.state.is_executing and server.deployment.needs_proof([])
            if coming or (server.standing.release and not server.standing.results):
                yield partial(bring_home, server)

    return add_operation(plan, "Collect results", missing)


def bring_home(server: Server) -> None:
    bring_evidence(server.plan, server.name)


def bring_evidence(plan: HostPlan, name: str, bench: bool = False) -> None:
    """With `bench`, the records are of the last bench, and not of the proof."""
    standing = plan.standing(name)
    folder = service_folder(plan.run.id, standing)
    fetch(plan, name, Receiver(folder), proof=_measured_proof(standing), bench=bench)
    write_summary(folder, standing)
    standing.results = RESULTS / plan.run.id


def keep_failure(plan: HostPlan, name: str) -> None:
    standing = plan.standing(name)
    summary = {**summary_of(standing), "measured_in": plan.run.id}
    plan.agent.call("keep_failure", name=name, proof=_measured_proof(standing), summary=summary)


def fetch(plan: HostPlan, name: str, receiver: Receiver, **wanted: Any) -> None:
    """`wanted` are the arguments of probe/service/evidence.py's `sources`."""

    def talk(link: Link) -> Any:
        with receiver:
            arguments = {"name": name, "known": receiver.known, **wanted}
            return link.call("send_evidence", arguments, take_piece=receiver.take)

    plan.run.worth_recording = True
    with plan.timed("collect"):
        plan.standing(name).packages = plan.agent.converse(talk)
    plan.run.warn(f"{plan.host.print_prefix}{name}: {note}" for note in receiver.notes)


def _measured_proof(standing: Standing) -> str | None:
    return standing.proof.get("key") if standing.figures else None
