"""Brings each server's figures, records, log and launch script into results/RUN/."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.service import evidence
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import RESULTS, service_folder, summary_of, write_summary
from inferfleet.results.storage.receiver import Receiver
from inferfleet.steps.context.operations import Action, add_operation
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.servers import servers
from inferfleet.steps.rpc.connection import Connection


def collect(plan: HostPlan) -> OperationMeta:
    """Fetch the results that this controller does not have yet."""
    candidates = servers(plan)

    def missing() -> Iterator[Action]:
        for server in candidates:
            # Before the rollout has run, pyinfra is only asking whether there will be anything.
            coming = not plan.host.state.is_executing and server.deployment.needs_proof([])
            if coming or (server.result.release and not server.result.results):
                yield partial(fetch_files, server)

    return add_operation(plan, "Collect results", missing)


def fetch_files(server: Server) -> None:
    fetch_evidence(server.plan, server.name)


def fetch_evidence(plan: HostPlan, name: str, bench: bool = False) -> None:
    """With `bench`, the records are of the last bench, and not of the proof."""
    result = plan.result(name)
    folder = service_folder(plan.run.id, result)
    fetch(plan, name, Receiver(folder), proof=_measured_proof(result), bench=bench)
    write_summary(folder, result)
    result.results = RESULTS / plan.run.id


def keep_failure(plan: HostPlan, name: str) -> None:
    result = plan.result(name)
    summary = {**summary_of(result), "measured_in": plan.run.id}
    plan.agent.remote(evidence.keep_failure)(name, _measured_proof(result), summary)


def fetch(plan: HostPlan, name: str, receiver: Receiver, **wanted: Any) -> None:
    """`wanted` are the arguments of probe/service/evidence.py's `sources`."""

    def talk(connection: Connection) -> Any:
        with receiver:
            send = connection.remote(evidence.send_evidence, receiver.take)
            return send(name, receiver.known, **wanted)

    plan.run.worth_recording = True
    with plan.timed("collect"):
        plan.result(name).packages = plan.agent.converse(talk)
    plan.run.warn(f"{plan.host.print_prefix}{name}: {note}" for note in receiver.notes)


def _measured_proof(result: ServiceResult) -> str | None:
    return result.proof.get("key") if result.figures else None
