"""One host's part in a rollout: switch each server, wait for it, and prove it."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from inferfleet.errors import Failure
from inferfleet.plan.survey import Survey
from inferfleet.probe.layout import items_of
from inferfleet.steps.drivers import start_again, swap_driver
from inferfleet.steps.link import LinkLost
from inferfleet.steps.planning import servers
from inferfleet.steps.results import bring_home
from inferfleet.steps.run import HostPlan
from inferfleet.steps.server import Server
from inferfleet.steps.staging import supervisord_item, write_release

PROOF_FORMAT = 1

# Passes by returning, and fails by raising Failure.
ProvingStep = Callable[[Server], None]


@dataclass(frozen=True)
class Task:
    """A server that is not yet as it should be, and the steps that must prove it."""

    server: Server
    prove: Sequence[ProvingStep]

    @property
    def step_names(self) -> list[str]:
        return [step.__name__ for step in self.prove]

    @property
    def needs_proof(self) -> bool:
        return self.server.deployment.needs_proof(self.step_names)

    @property
    def is_due(self) -> bool:
        seen = self.server.deployment.seen
        return self.needs_proof or seen.exposed or not seen.answers

    @property
    def description(self) -> str:
        name, deployment = self.server.name, self.server.deployment
        if reason := deployment.start_reason:
            return f"start and prove release {deployment.release.id} of {name} ({reason})"
        if deployment.seen.exposed:
            return f"close the internal ports of {name} again"
        if self.needs_proof:
            return f"prove release {deployment.release.id} of {name}, without a restart"
        return f"wait for {name}, which runs but does not answer"


def take_turns(tasks: list[Task]) -> None:
    """One after another, so that none is measured while another loads. Stops at a failure."""
    plan, stopped = tasks[0].server.plan, []
    try:
        plan.agent.lock()
        if tasks[0].server.deployment.new_driver:
            with plan.timed("driver"):
                stopped = swap_driver(plan)
        for task in tasks:
            plan.host.log(task.description)
            _attempt(task)
        if len(plan.services) > 1:
            _check_neighbours(plan)
    except LinkLost as lost:
        for task in tasks:
            task.server.standing.state = "unreachable"
        plan.fail(f"{lost} Run again to finish what was begun.")
    except Failure as failure:
        plan.fail(failure)
        with suppress(Failure):
            start_again(plan, stopped)
        # pyinfra gives a failed host no later step, so what did pass is fetched now.
        for task in tasks:
            if task.server.proof and not task.server.standing.results:
                with suppress(Failure):
                    bring_home(task.server)


def _attempt(task: Task) -> None:
    try:
        _bring_up(task)
    except LinkLost:
        raise
    except Failure as failure:
        raise Failure(f"{task.server.name}: {failure}{_after_failure(task.server)}") from None


def _check_neighbours(plan: HostPlan) -> None:
    """A service that starts can take the memory of one that was fine a moment ago."""
    now = Survey.model_validate(plan.agent.call("survey", paths=[], ports=[]))
    for server in servers(plan):
        seen = now.service(server.name)
        if not seen.running or seen.restarts != server.restarts:
            notes = _after_failure(server)
            raise Failure(f"{server.name}: the engine exited while another service started.{notes}")


def _bring_up(task: Task) -> None:
    server = task.server
    plan, deployment, standing = server.plan, server.deployment, server.standing
    if deployment.start_reason:
        with plan.timed("switch"):
            _switch(server)
    elif deployment.seen.exposed:
        plan.agent.call("close_ports", name=server.name)
    elif not deployment.seen.proof and not deployment.seen.answers:
        # An interrupted run started it, and it has yet to come up.
        standing.state = "starting"
    if task.needs_proof:
        _begin_proof(task)
    with plan.timed("wait until ready"):
        request = {
            "fixed_length": deployment.blueprint.engine.fixed_length,
            "extra": server.service.request,
            "quirks": deployment.launches[0].dialect,
        }
        server.proof["dialect"] = server.probe("ready", "starting", **request)
    server.log("ready")
    if task.needs_proof:
        standing.state = "unproven"
        for name, step in zip(task.step_names, task.prove, strict=True):
            with plan.timed(name.replace("_", " ")):
                _pass_through(step, server)
        _set_proof(server, server.proof)
    standing.state = "serving"


def _pass_through(step: ProvingStep, server: Server) -> None:
    try:
        step(server)
    except Failure:
        raise
    except Exception:
        # A playbook's own step may raise anything, and that must fail only its host.
        raise Failure(f"a proving step broke:\n{traceback.format_exc().rstrip()}") from None


def start_order(server: Server) -> dict[str, Any]:
    """What the agent needs to know to start a staged release."""
    deployment, tool = server.deployment, supervisord_item(server.plan)
    needs = items_of(deployment.blueprint.manifest()) + ([("tools", tool)] if tool else [])
    pin = deployment.blueprint.environment.pin
    return {
        "name": server.name,
        "release": deployment.release.id,
        "secrets": deployment.secrets_file,
        "needs": [f"{kind}/{item}" for kind, item in needs],
        "origin": {
            "fleet": server.plan.run.origin,
            "supervisord": tool,
            "pin": pin and pin.model_dump(exclude_defaults=True),
        },
    }


def _switch(server: Server) -> None:
    plan, deployment, standing = server.plan, server.deployment, server.standing
    if server.is_replanned and not deployment.release_is_in_place:
        write_release(server)
    standing.state = "switching"
    standing.previous = plan.agent.call("switch", **start_order(server))
    server.restarts = [0] * server.service.replicas
    standing.state, standing.release = "starting", deployment.release.id
    standing.manifest = deployment.blueprint.manifest()


def _begin_proof(task: Task) -> None:
    """Until the new proof is stored the host has none, so a run cut short is finished later."""
    server = task.server
    _set_proof(server, None)
    server.proof.update(
        format=PROOF_FORMAT,
        key=server.deployment.proof_key,
        release=server.deployment.release.id,
        run=server.plan.run.id,
        began=datetime.now(UTC).isoformat(timespec="seconds"),
        steps=task.step_names,
        workload=server.load,
    )
    server.standing.proof, server.standing.results = server.proof, None


def _set_proof(server: Server, proof: dict[str, Any] | None) -> None:
    release = server.deployment.release.id
    server.plan.agent.call("set_proof", name=server.name, release=release, proof=proof)


def _after_failure(server: Server) -> str:
    """Fetch the evidence, and say what is left on the host."""
    standing, notes = server.standing, []
    never_came_up = standing.state == "starting"
    standing.state = "failed"
    with suppress(Failure):
        bring_home(server)
        notes.append(f"Its full log is under {standing.results}.")
    if never_came_up:
        # Or it would load the model again and again, for nothing.
        with suppress(Failure):
            server.plan.agent.call("stop", name=server.name)
            notes.append("It has been stopped.")
    if never_came_up and standing.previous:
        notes.append(f"To go back to {standing.previous}, undo the change and serve again.")
    return "\n" + " ".join(notes) if notes else ""
