"""The switch: one operation that takes the whole fleet to its new releases and proves them."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from typing import Any

from pyinfra.api import Host, State
from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure
from inferfleet.plan.waves import waves
from inferfleet.results.table import name_hosts
from inferfleet.steps.changes import add_operation, announce
from inferfleet.steps.link import LinkLost
from inferfleet.steps.planning import servers
from inferfleet.steps.results import bring_home
from inferfleet.steps.run import HostPlan, Refusal, Run
from inferfleet.steps.server import Server
from inferfleet.steps.staging import supervisord_item

PROOF_FORMAT = 1

# Passes by returning, and fails by raising Failure.
ProvingStep = Callable[[Server], None]


@dataclass(frozen=True)
class _Task:
    """A server that is not yet as it should be, and the steps that must prove it."""

    server: Server
    prove: Sequence[ProvingStep]

    @property
    def step_names(self) -> list[str]:
        return [getattr(step, "__name__", type(step).__name__) for step in self.prove]

    @property
    def needs_proof(self) -> bool:
        return self.server.deployment.needs_proof(self.step_names)

    @property
    def description(self) -> str:
        name, deployment = self.server.name, self.server.deployment
        if reason := deployment.start_reason:
            return f"start and prove release {deployment.release.id} of {name} ({reason})"
        if self.needs_proof:
            return f"prove release {deployment.release.id} of {name}, without a restart"
        return f"wait for {name}, which runs but does not answer"


def roll_out(plan: HostPlan, prove: Sequence[ProvingStep] = ()) -> OperationMeta:
    """Start what has changed, wait until it generates, and pass it through `prove` in order."""
    run = plan.run
    run.pursue("serve")
    candidates = (_Task(server, prove) for server in servers(plan))
    tasks = [t for t in candidates if t.needs_proof or not t.server.deployment.seen.answers]
    announce(plan, [task.description for task in tasks])
    fleet: _Rollout = run.once("rollout", lambda: _Rollout(run))
    # pyinfra finishes an operation on all hosts before the next begins, so the first host to get
    # here can set the whole fleet going. Each then waits, and reports its own outcome.
    take_part = partial(run.once, "drive", partial(fleet.drive, plan.host.state))
    added = add_operation(plan, "Roll out", lambda: [take_part] if tasks else [])
    fleet.enrol(plan.host, tasks)
    return added


@dataclass(eq=False)
class _Rollout:
    run: Run
    tasks: dict[str, list[_Task]] = field(default_factory=dict)
    # pyinfra's name for the operation, which it derives from the line that adds it.
    operation: str | None = None

    def enrol(self, host: Host, tasks: list[_Task]) -> None:
        self.operation = self.operation or host.op_hash_order[-1]
        if self.operation != host.op_hash_order[-1]:
            raise Refusal("Call roll_out once, from one line: it switches the whole fleet.")
        self.tasks[host.name] = tasks

    def drive(self, state: State) -> None:
        run = self.run
        run.worth_recording = True
        tasks = [task for host in run.hosts for task in self.tasks.get(host, [])]
        failed_before = [host.name for host in state.inventory if host in state.failed_hosts]
        for wave in waves(tasks):
            if failed := failed_before or list(run.failures):
                for task in wave:
                    task.server.plan.fail(f"not switched, because {name_hosts(failed)} failed.")
                continue
            # A host's services take turns, so that none is measured while another loads.
            by_host = groupby(wave, key=lambda task: task.server.plan)
            run.each(_take_turns, [list(turns) for _, turns in by_host])


def _take_turns(tasks: list[_Task]) -> None:
    for task in tasks:
        server = task.server
        try:
            server.plan.host.log(task.description)
            server.plan.agent.lock()
        except Failure as failure:
            server.plan.fail(failure)
            return
        try:
            _bring_up(task)
        except LinkLost as lost:
            server.standing.state = "unreachable"
            server.plan.fail(f"{lost} Run again to finish what was begun.")
            return
        except Failure as failure:
            server.plan.fail(f"{server.name}: {failure}{_after_failure(server)}")
            return


def _bring_up(task: _Task) -> None:
    server = task.server
    plan, deployment, standing = server.plan, server.deployment, server.standing
    server.restarts = [replica.restarts for replica in deployment.seen.replicas]
    if deployment.start_reason:
        with plan.timed("switch"):
            _switch(server)
    if task.needs_proof:
        _begin_proof(task)
    with plan.timed("wait until ready"):
        request = {
            "fixed_length": deployment.blueprint.engine.fixed_length,
            "extra": server.service.request,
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


def _switch(server: Server) -> None:
    plan, deployment, standing = server.plan, server.deployment, server.standing
    tool = supervisord_item(plan)
    needs = deployment.stored_items | ({"tools": tool} if tool else {})
    standing.state = "switching"
    standing.previous = plan.agent.call(
        "switch",
        name=server.name,
        release=deployment.release.id,
        secrets=deployment.secrets_file,
        needs=[f"{kind}/{item}" for kind, item in needs.items()],
        origin={"fleet": plan.run.file.path.name, "supervisord": tool},
    )
    server.restarts = [0] * server.service.replicas
    standing.state, standing.release = "starting", deployment.release.id
    standing.manifest = deployment.blueprint.manifest()


def _begin_proof(task: _Task) -> None:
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
    """Fetch the evidence now, as pyinfra gives a failed host no later step. Say what is left."""
    standing, notes = server.standing, [""]
    never_came_up = standing.state == "starting"
    standing.state = "failed"
    with suppress(Failure):
        bring_home(server)
        notes.append(f"Its full log is under {standing.results}.")
        if never_came_up:
            # Or it would load the model again and again, for nothing.
            server.plan.agent.call("stop", name=server.name)
            notes.append("It has been stopped.")
    if never_came_up and standing.previous:
        notes.append(f"To go back to {standing.previous}, undo the change and serve again.")
    return "\n" + " ".join(notes).strip() if notes[1:] else ""
