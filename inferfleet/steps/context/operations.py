"""Turns a step's work into a pyinfra operation."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from pyinfra.api import FunctionCommand, Host, State, operation
from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.run import HostPlan, Run

Action = Callable[[], object]


@dataclass(frozen=True)
class Change:
    # Completes "will ..." and "cannot ...".
    description: str
    make: Action


def apply(plan: HostPlan, name: str, changes: Sequence[Change]) -> OperationMeta:
    """Add the operation `name`, which makes `changes` in order, under the host's lock."""
    announce(plan, [change.description for change in changes])
    return add_operation(plan, name, lambda: [partial(make, plan, name, [c]) for c in changes])


def announce(plan: HostPlan, descriptions: Sequence[str]) -> None:
    """Say what is coming, under --dry and before the prompt. pyinfra only counts operations."""
    if plan.run.previews:
        for description in descriptions:
            plan.host.log(f"will {description}")
            plan.run.actions.setdefault(plan.host.name, []).append(description)


def add_operation(
    plan: HostPlan, name: str, actions: Callable[[], Iterable[Action]]
) -> OperationMeta:
    """pyinfra asks for `actions` to see whether there are any, and again when it runs them.

    An action fails its host by raising Failure, or by calling `plan.fail`.
    """

    # pyinfra heeds the result only of a function whose parameters are named state and host.
    def act(state: State, host: Host, action: Action) -> bool:
        with plan.or_fail():
            action()
        return host.name not in plan.run.failures

    # As for pyinfra's python.call, so that an action can run stock operations.
    @operation(_set_in_op=False)
    def step() -> Generator[FunctionCommand, None, None]:
        for action in actions():
            yield FunctionCommand(act, (action,), {})

    # A step that has failed is undone, and --retry would only repeat its verdict.
    plan.run.operations.append(added := step(name=name, _retries=0))
    return added


def together(plan: HostPlan, name: str, drive: Action, takes_part: bool = True) -> OperationMeta:
    """Add an operation in which the first host to arrive does `drive` for all of them."""

    def drive_once() -> object:
        return plan.run.call_once(lambda: drive(), key=name)

    return add_operation(plan, name, lambda: [drive_once] if takes_part else [])


def call_off_after_failure(run: Run, state: State) -> bool:
    """Fail every host if an earlier operation has failed on any. Returns whether it has."""
    failed = [host.name for host in state.inventory if host in state.failed_hosts]
    if failed:
        for plan in run.plans.values():
            plan.fail(f"not started, because {name_hosts(failed)} failed.")
    return bool(failed)


def make(plan: HostPlan, phase: str, changes: Iterable[Change]) -> None:
    for change in changes:
        plan.host.log(change.description)
        plan.run.worth_recording |= plan.run.goal in ("serve", "install drivers")
        with plan.timed(phase.lower()):
            plan.agent.lock()
            try:
                change.make()
            except (Failure, OSError) as failure:
                raise Failure(f"cannot {change.description}: {failure}") from None
