"""What a run has found so far. The hooks print and record it when the run ends."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyinfra import logger

from inferfleet.errors import Problem
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.timeline import Clock

if TYPE_CHECKING:
    from inferfleet.results.analysis.tuning import Tuning
    from inferfleet.results.storage.reader import RunResults
    from inferfleet.results.terminal.status import Status
    from inferfleet.results.terminal.usage import Usage


@dataclass(eq=False, kw_only=True)
class RunResult:
    service_results: dict[tuple[str, str], ServiceResult] = field(default_factory=dict)
    # The first thing that went wrong on each host.
    failures: dict[str, str] = field(default_factory=dict)
    # The gate at which that was, in a rollout, and the hosts whose connection was lost for good.
    gates: dict[str, str] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    # Said last: why the run as a whole has failed, and what each host is left with.
    verdicts: list[str] = field(default_factory=list)
    outcomes: dict[str, list[str]] = field(default_factory=dict)
    interrupted_by: int | None = None
    # False for a run that found nothing to do, which leaves no folder of results.
    worth_recording: bool = False
    # The run's folder, once it is written and read again.
    results: "RunResults | None" = None
    # Under --dry, for each host: what would be done, and what each service would go from and to.
    actions: dict[str, list[str]] = field(default_factory=dict)
    switches: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # The operations that are steps. Any other is the playbook's own.
    operations: list[object] = field(default_factory=list)
    # What to say below the closing table.
    notes: list[str] = field(default_factory=list)
    # How `check` reports, "table" or "json", and what it has found on each host.
    report: str | None = None
    problems: dict[str, list[Problem]] = field(default_factory=dict)
    # What `status`, `history` and `usage` have found.
    status: "Status | None" = None
    history: list[dict[str, Any]] = field(default_factory=list)
    usage: "Usage | None" = None
    tunings: list["Tuning"] = field(default_factory=list)
    # The driver that each host has loaded, where a step has looked.
    drivers: dict[str, str | None] = field(default_factory=dict)
    # Each is shown once, however many hosts share it.
    warnings: set[str] = field(default_factory=set)
    clock: Clock = field(default_factory=Clock)

    def say(self, text: str) -> None:
        logger.info(text)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.add(warning)
                logger.warning(warning)
