"""What all hosts of one pyinfra process share, and each host's part of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from pyinfra.api import Host
from pyinfra.api.exceptions import PyinfraError

from inferfleet.errors import Failure
from inferfleet.fleet import Accelerator, AnyGateway, Service
from inferfleet.fleet.schema.groups import Override
from inferfleet.plan.host.ownership import Ownership
from inferfleet.plan.host.survey import Survey
from inferfleet.probe.layout import WHOLE_HOST
from inferfleet.probe.records import hosts_in
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.terminal.table import failure_lines, plain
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
    "drain",
    "stop",
    "remove",
    "run a batch",
    "benchmark",
    "evaluate",
    "tune",
    "collect",
    "install drivers",
    "check",
    "report status",
    "report history",
    "report usage",
    "show logs",
    "watch",
]
# These touch no service, so they may meet one of another fleet's.
_HARMLESS = (
    "collect",
    "install drivers",
    "check",
    "report status",
    "report history",
    "report usage",
    "show logs",
    "watch",
)
# These start nothing, so they need not pass over a host that is drained.
_FOR_DRAINED_HOSTS = (*(goal for goal in _HARMLESS if goal != "check"), "drain", "stop", "remove")


class Out(NamedTuple):
    # "out" by the fleet file, "drained" by a host's mark, or "incomplete" for lack of a rank.
    state: str
    reason: str


class PreflightError(PyinfraError):
    """Ends the run while it is being planned. pyinfra shows no traceback for this kind."""


@dataclass(eq=False, kw_only=True)
class Run(RunConfig, RunResult, Tasks):
    current: ClassVar["Run | None"] = None

    plans: dict[str, "HostPlan"] = field(default_factory=dict)
    # Gateways' hosts that --limit has left out.
    outsiders: list["HostPlan"] = field(default_factory=list)
    goal: Goal | None = None
    # Whether it serves the drained hosts, and no others.
    undrains: bool = False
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
        if not (goal.startswith(("report", "watch")) or self.undrains):
            self.call_once(self._name_passed_over)

    def _name_passed_over(self) -> None:
        notes = {host: f"passed over, as it is out: {why}" for host, why in self.out.items()}
        for host, plan in self.plans.items():
            names = [name for name in plan.listed if self.selects(name) and not plan.acts_on(name)]
            if names and (out := plan.why_out(names[0])):
                cause = f"as it is {out.state}: {out.reason}"
                notes[host] = f"passed over for {', '.join(names)}, {cause}"
        for line in failure_lines(notes):
            self.say(plain(line))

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

    @cached_property
    def listed(self) -> dict[str, Service]:
        """All the services that the fleet file gives the host."""
        return self.run.file.fleet.services_on(self.host.name)

    @property
    def services(self) -> dict[str, Service]:
        """Those that this run acts on."""
        return {name: service for name, service in self.listed.items() if self.acts_on(name)}

    def acts_on(self, name: str) -> bool:
        run = self.run
        return run.selects(name) and (run.goal in _FOR_DRAINED_HOSTS or self.may_serve(name))

    def may_serve(self, name: str) -> bool:
        out = self.why_out(name)
        return bool(out and out.state == "drained") if self.run.undrains else not out

    def why_out(self, name: str) -> Out | None:
        """A replica is out if any of its hosts is."""
        run, out = self.run, self.run.file.fleet.out
        if reason := out.get(self.host.name):
            return Out("out", reason)
        ranks = run.file.fleet.ranks_of(name, self.host.name)
        for host in (host for host in ranks if host in out):
            return Out("incomplete", f"{host} is out: {out[host]}")
        for host in (host for host in ranks if run.plans and host not in run.plans):
            if host in run.hosts:
                return Out("incomplete", f"{host} does not answer")
        for plan in (self, *self.plans_of(ranks)):
            if mark := plan.seen.drained.get(WHOLE_HOST) or plan.seen.drained.get(name):
                return Out("drained", str(mark))
        # A spare that stands in stays for as long as its partners are left as they are.
        partners = [] if name in self.listed else self.partners(name)
        return next(
            filter(None, (one.why_out(name) for one in partners if name in one.listed)), None
        )

    def partners(self, name: str) -> list["HostPlan"]:
        """The other hosts of this run with which the service runs as one replica now."""

        def hosts(plan: HostPlan) -> list[str]:
            seen = plan.seen.service(name)
            return [] if seen.stopped else hosts_in(seen.manifest)

        others = (plan for plan in self.plans_of(hosts(self)) if plan is not self)
        return [plan for plan in others if hosts(plan) == hosts(self)]

    def plans_of(self, hosts: Iterable[str]) -> list["HostPlan"]:
        """Of those that are in the run."""
        return [self.run.plans[host] for host in hosts if host in self.run.plans]

    @property
    def is_passed_over(self) -> bool:
        """Then the run leaves its driver and its files alone too."""
        if self.listed:
            return not (self.services or self.dropped)
        return self.run.goal not in _FOR_DRAINED_HOSTS and not self.may_serve(WHOLE_HOST)

    @property
    def gateways(self) -> dict[str, AnyGateway]:
        gateways = self.run.file.fleet.gateways_on(self.host.name)
        return {name: one for name, one in gateways.items() if self.run.selects_gateway(name)}

    @property
    def dropped(self) -> list[str]:
        """Services that this fleet file has started here, and no longer has here."""
        ours = ((name, self.seen.service(name)) for name in self.owned.services)
        running = (name for name, seen in ours if not seen.stopped and not seen.is_batch)
        return [name for name in running if name not in self.listed and self.acts_on(name)]

    @property
    def group(self) -> str:
        return self.run.file.fleet.group_of(self.host.name)

    @property
    def override(self) -> Override:
        return self.run.file.fleet.override(self.host.name)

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
