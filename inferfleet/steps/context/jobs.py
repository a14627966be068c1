"""Runs the tasks of probe/jobs/tasks.py detached on a host, and waits for their results."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Concatenate

from pyinfra import logger

from inferfleet.agent.background.jobs import follow
from inferfleet.probe.jobs.target import Target
from inferfleet.probe.records import Job
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.rpc.typed import P, R, stub

_numbers = count(1)


@dataclass(frozen=True)
class Jobs:
    """For one running service. `Job` explains the fields."""

    plan: HostPlan
    name: str
    restarts: list[int]
    timeout: float
    failures: Mapping[str, str]

    def remote(
        self, task: Callable[Concatenate[Target, P], Awaitable[R]], doing: str
    ) -> Callable[P, R]:
        """The host's `task`, to be called with its own arguments. `doing` labels its progress."""
        return stub(task, partial(self.run, doing=doing))

    def run(self, task: str, doing: str, **arguments: Any) -> Any:
        job = Job(
            id=job_id(self.plan),
            task=task,
            arguments=arguments,
            restarts=self.restarts,
            timeout=self.timeout,
            failures=dict(self.failures),
        )
        return follow_job(self.plan, self.name, doing, job)


def job_id(plan: HostPlan) -> str:
    return f"{plan.run.id}/{next(_numbers)}"


def follow_job(plan: HostPlan, name: str, doing: str, job: Job) -> Any:
    if plan.host.state.print_input:
        logger.info(f"{plan.host.print_prefix}>>> inferfleet job: {job['task']}")
    with plan.progress(f"{name}: {doing}") as report:
        return plan.agent.remote(follow, report)(name, job)
