"""What all hosts of one pyinfra process share, and each host's part of it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import gevent
from gevent.pool import Group
from pyinfra import logger
from pyinfra.api import Host
from pyinfra.api.exceptions import PyinfraError

from inferfleet.errors import Failure, Problem
from inferfleet.fleet import FleetFile, Gateway, Service
from inferfleet.fleet.access import Access
from inferfleet.plan.host.ownership import Ownership
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.templates import Templates
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import new_run_id
from inferfleet.results.terminal.grouping import FEW_HOSTS
from inferfleet.results.timeline import Clock, Span, span
from inferfleet.steps.context.agent_client import Agent
from inferfleet.steps.context.ownership import Owned

if TYPE_CHECKING:
    from inferfleet.results.analysis.tuning import Tuning
    from inferfleet.results.storage.reader import RunResults
    from inferfleet.results.terminal.status import Status

T = TypeVar("T")
Item = TypeVar("Item")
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


@dataclass
class Run:
    current: ClassVar["Run | None"] = None

    file: FleetFile
    # pyinfra's command line, by the names of its options.
    options: dict[str, Any]
    # The hosts that --limit leaves, in the fleet file's order.
    hosts: list[str]
    id: str = field(default_factory=new_run_id)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    plans: dict[str, "HostPlan"] = field(default_factory=dict)
    service_results: dict[tuple[str, str], ServiceResult] = field(default_factory=dict)
    # The first thing that went wrong on each host.
    failures: dict[str, str] = field(default_factory=dict)
    # The gate at which that was, in a rollout, and the hosts whose link was lost for good.
    gates: dict[str, str] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    # Said last: why the run as a whole has failed, and what each host is left with.
    verdicts: list[str] = field(default_factory=list)
    outcomes: dict[str, list[str]] = field(default_factory=dict)
    # Gateways' hosts that --limit has left out.
    outsiders: list["HostPlan"] = field(default_factory=list)
    interrupted_by: int | None = None
    goal: Goal | None = None
    # False for a run that found nothing to do, which leaves no folder of results.
    worth_recording: bool = False
    # The run's folder, once it is written and read again.
    results: "RunResults | None" = None
    # What to say below the closing table.
    notes: list[str] = field(default_factory=list)
    # How `check` reports, "table" or "json", and what it has found on each host.
    report: str | None = None
    problems: dict[str, list[Problem]] = field(default_factory=dict)
    # What `status` and `history` have found.
    status: "Status | None" = None
    history: list[dict[str, Any]] = field(default_factory=list)
    tunings: list["Tuning"] = field(default_factory=list)
    # The driver that each host has loaded, where a step has looked.
    drivers: dict[str, str | None] = field(default_factory=dict)
    # Each is shown once, however many hosts share it.
    warnings: set[str] = field(default_factory=set)
    tasks: Group = field(default_factory=Group)
    _shared: dict[Hashable, "gevent.Greenlet[..., Any]"] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    access: dict[str, Access] = field(default_factory=dict)
    _ownerships: dict[bool, Ownership] = field(default_factory=dict)

    @property
    def dry(self) -> bool:
        return any(self.options[name] for name in ("dry", "debug_facts", "debug_operations"))

    @property
    def will_prompt(self) -> bool:
        never_asks = self.options["operations"][0] in ("debug-inventory", "exec", "fact")
        return not (self.options["yes"] or self.dry or never_asks)

    @property
    def is_crowded(self) -> bool:
        """Whether equal hosts are shown as one."""
        return len(self.hosts) > FEW_HOSTS and not self.options["verbosity"]

    @property
    def origin(self) -> str:
        """Tells this fleet's services from others on a host. Many files are named fleet.yaml."""
        return self.file.fleet.name or str(self.file.path.resolve())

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

    @cached_property
    def templates(self) -> Templates:
        return Templates.of(self.file.path)

    @property
    def serves(self) -> bool:
        return self.goal == "serve"

    @property
    def data(self) -> dict[str, str]:
        """What --data has set."""
        return dict(pair.partition("=")[::2] for pair in self.options["data"] or ())

    def asks_for(self, report: str) -> str | None:
        """The form, "table" or "json", that --data has named for a report."""
        return chosen if (chosen := self.data.get(report)) in ("table", "json") else None

    def say(self, text: str) -> None:
        logger.info(text)

    def pursue(self, goal: Goal) -> None:
        """All steps act on one survey, which a step with another goal would make untrue."""
        if self.goal not in (None, goal):
            raise PreflightError(f"One run cannot both {self.goal} and {goal}. Make it two runs.")
        self.goal = goal
        if goal not in _HARMLESS:
            self.once("owners", self._refuse_clashes)

    def _refuse_clashes(self) -> None:
        clashes = {plan: list(plan.owned.clashes(self.goal)) for plan in self.plans.values()}
        for plan in filter(clashes.get, clashes):
            plan.fail("\n".join(map(str, clashes[plan])))
        if any(clashes.values()):
            raise PreflightError("")

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.add(warning)
                logger.warning(warning)

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        """Do `work` for the first host that asks. The others wait and share its outcome."""
        if key not in self._shared:
            self._shared[key] = self._spawn(work)
        result: T = _unwrap(self._shared[key])
        return result

    def each(self, work: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        """All at once, and outside pyinfra's pool, whose slots the waiting hosts hold."""
        tasks = [self._spawn(work, item) for item in items]
        gevent.joinall(tasks)
        return [_unwrap(task) for task in tasks]

    @contextmanager
    def meanwhile(self, work: Callable[[], object]) -> Iterator[None]:
        """Do `work` beside the block, and wait for it. If the block fails, it is called off."""
        task = self._spawn(work)
        try:
            yield
        except Exception:
            task.kill()
            raise
        _unwrap(task)

    def _spawn(self, work: Callable[..., Any], *arguments: Any) -> "gevent.Greenlet[..., Any]":
        def outcome() -> Any:
            # Returned, because gevent prints a traceback for whatever a greenlet raises.
            try:
                return work(*arguments)
            except Exception as error:
                return error

        return self.tasks.spawn(outcome)


def _unwrap(task: "gevent.Greenlet[..., Any]") -> Any:
    outcome = task.get()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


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
        self.agent.on_lock = self.owned.claim

    @property
    def owned(self) -> Owned:
        return Owned(self)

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

    def result(self, service: str) -> ServiceResult:
        key = (self.host.name, service)
        return self.run.service_results.setdefault(key, ServiceResult(*key))

    def fail(self, failure: Failure | str) -> None:
        self.run.failures.setdefault(self.host.name, str(failure))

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
