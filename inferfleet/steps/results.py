"""Brings each server's figures, records, log and launch script into results/RUN/."""

from collections.abc import Iterator
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.results.folder import write_service
from inferfleet.steps.changes import Action, add_operation
from inferfleet.steps.planning import servers
from inferfleet.steps.run import HostPlan
from inferfleet.steps.server import Server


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


def bring_evidence(plan: HostPlan, name: str) -> None:
    standing = plan.standing(name)
    plan.run.worth_recording = True
    proof = standing.proof["key"] if standing.figures else None
    with plan.timed("collect"):
        evidence = plan.agent.call("evidence", name=name, proof=proof)
        standing.packages = evidence["packages"]
        standing.results = write_service(plan.run.id, standing, evidence["replicas"])
