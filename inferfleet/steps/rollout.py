"""The switch: one operation that takes the whole fleet to its new releases and proves them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from pyinfra.api import Host, State
from pyinfra.api.operation import OperationMeta

from inferfleet.plan.waves import waves
from inferfleet.results.table import name_hosts
from inferfleet.steps.bring_up import ProvingStep, Task, take_turns
from inferfleet.steps.changes import add_operation, announce
from inferfleet.steps.planning import servers
from inferfleet.steps.run import HostPlan, Refusal, Run


def roll_out(plan: HostPlan, prove: Sequence[ProvingStep] = ()) -> OperationMeta:
    """Start what has changed, wait until it generates, and pass it through `prove` in order."""
    run = plan.run
    run.pursue("serve")
    if not all(getattr(step, "__name__", "").isidentifier() for step in prove):
        raise Refusal(
            "A proof records its steps by name: write each with def, not lambda or partial."
        )
    candidates = (Task(server, prove) for server in servers(plan))
    tasks = [task for task in candidates if task.is_due]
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
    tasks: dict[str, list[Task]] = field(default_factory=dict)
    # pyinfra's name for the operation, which it derives from the line that adds it.
    operation: str | None = None

    def enrol(self, host: Host, tasks: list[Task]) -> None:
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
            by_host = groupby(wave, key=lambda task: task.server.plan)
            run.each(take_turns, [list(turns) for _, turns in by_host])
