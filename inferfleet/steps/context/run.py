"""What all hosts of one pyinfra process share, and each host's part of it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from pyinfra.api import Host
from pyinfra.api.exceptions import PyinfraError

from inferfleet.errors import Failure
from inferfleet.fleet import Accelerator, Gateway, Service
from inferfleet.plan.host.ownership import Ownership
from inferfleet.plan.host.survey import Survey
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.timeline import Span, span
from inferfleet.steps.console import Report, progress
from inferfleet.steps.context.agent_client import Agent
from inferfleet.steps.context.config import RunConfig
from inferfleet.steps.context.ownership import Owned
from inferfleet.steps.context.result import RunResult
from inferfleet.steps.context.tasks import Tasks

Goal = Literal[
    "serve",
    "restart",
    "roll back",
    "stop",
    "remove",
    "run a batch",
    "benchmark",
    "tune",
    "collect",
    "install drivers",
    "check",
    "report status",
    "report history",
    "show logs",
]
# These touch no service, so they may meet one of another fleet's.
_HARMLESS = ("collect", "install drivers", "check", "report status", "report history", "show logs")


class PreflightError(PyinfraError):
    """Ends the run while it is being planned. pyinfra shows no traceback for this kind."""


@dataclass(eq=False, kw_only=True)
class Run(RunConfig, RunResult, Tasks):
    current: ClassVar["Run | None"] = None

    plans: dict[str, "HostPlan"] = field(default_factory=dict)
    # Gateways' hosts that --limit has left out.
    outsiders: list["HostPlan"] = field(default_factory=list)
    goal: Goal | None = None
    _ownerships: dict[bool, Ownership] = field(default_factory=dict)

    @property
    def ownership(self) -> Ownership:
        """For use after the survey."""
        # Only serve plans the releases, and so can tell a service of ours from one that is like it.
        by_likeness = self.goal in (None, "serve", "check", "report status")
        if by_likeness not in self._ownerships:
            hosts = {host: plan.seen.services for host, plan in self.plans.items()}
            path = str(self.file.path.resolve())
            self._ownerships[by_likeness] = Ownership.of(self.file.fleet, path, hosts, by_likeness)
        return self._ownerships[by_likeness]

    @property
    def serves(self) -> bool:
        return self.goal == "serve"

    def pursue(self, goal: Goal) -> None:
        """All steps act on one survey, which a step with another goal would make untrue."""
        if self.goal not in (None, goal):
            raise PreflightError(f"One run cannot both {self.goal} and {goal}. Make it two runs.")
        self.goal = goal
        if goal not in _HARMLESS:
            self.call_once(self._refuse_clashes)

    def _refuse_clashes(self) -> None:
        clashes = {plan: list(plan.owned.clashes(self.goal)) for plan in self.plans.values()}
        for plan in filter(clashes.get, clashes):
            plan.fail("\n".join(map(str, clashes[plan])))
        if any(clashes.values()):
            raise PreflightError("")


@dataclass(eq=False)
class HostPlan:
    """One host as it was surveyed. Every step takes this."""

    run: Run = field(repr=False)
    host: Host
    agent: Agent = field(repr=False)
    seen: Survey = field(repr=False)
    seconds: dict[str, float] = field(default_factory=dict, repr=False)
    # Bytes of runtimes, models and releases, by where they came from.
    received: Counter[str] = field(default_factory=Counter, repr=False)
    timeline: list[Span] = field(default_factory=list, repr=False)
    # Until its driver is staged, other hosts cannot count on it for files.
    may_reboot: bool = False

    def __post_init__(self) -> None:
        self.agent.on_lock = lambda: self.owned.claim(self.agent)

    @property
    def owned(self) -> Owned:
        return Owned(self.run, self.run.ownership, self.host.name, self.seen)

    @property
    def services(self) -> dict[str, Service]:
        return self.run.file.fleet.services_on(self.host.name)

    @property
    def gateways(self) -> dict[str, Gateway]:
        return self.run.file.fleet.gateways_on(self.host.name)

    @property
    def dropped(self) -> list[str]:
        """Services that this fleet file has started here, and no longer has here."""
        ours = ((name, self.seen.service(name)) for name in self.owned.services)
        running = (name for name, seen in ours if not seen.stopped and not seen.is_batch)
        return [name for name in running if name not in self.services]

    @property
    def group(self) -> str:
        groups = self.run.file.fleet.groups
        return next(name for name, group in groups.items() if self.host.name in group.hosts)

    @property
    def accelerator(self) -> Accelerator:
        return self.run.file.fleet.groups[self.group].accelerator

    def result(self, service: str) -> ServiceResult:
        key = (self.host.name, service)
        return self.run.service_results.setdefault(key, ServiceResult(*key))

    def warn(self, text: str) -> None:
        self.run.warn([self.host.print_prefix + text])

    def fail(self, failure: Failure | str) -> None:
        self.run.failures.setdefault(self.host.name, str(failure))

    @contextmanager
    def or_fail(self, prefix: str = "") -> Iterator[None]:
        """A Failure in the block fails this host, and goes no further."""
        try:
            yield
        except Failure as failure:
            self.fail(f"{prefix}{failure}")

    def progress(self, title: str) -> AbstractContextManager[Report]:
        return progress(f"[{self.host.name}] {title}")

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = self.run.clock.now
        try:
            yield
        finally:
            self.note_time(phase, began)

    def note_time(self, phase: str, began: float) -> None:
        """Count the time from `began`, on the run's clock, until now."""
        self.timeline.append(spent := span(phase, began, self.run.clock.now))
        self.seconds[phase] = round(self.seconds.get(phase, 0) + spent["seconds"], 3)
