"""Runs one of probe/jobs/tasks.py detached on a host, and waits for its result."""

from itertools import count
from typing import Any

from pyinfra import logger

from inferfleet.steps.console import progress
from inferfleet.steps.context.run import HostPlan

_numbers = count(1)


def run_job(plan: HostPlan, name: str, doing: str, **job: Any) -> Any:
    """`job` has the `task`, its `arguments`, and the `restarts`, `timeout` and `failures`."""
    job["id"] = f"{plan.run.id}/{next(_numbers)}"
    if plan.host.state.print_input:
        logger.info(f"{plan.host.print_prefix}>>> inferfleet job: {job['task']}")
    with progress(f"[{plan.host.name}] {name}: {doing}") as report:
        return plan.agent.call("follow", report=report, name=name, job=job)
