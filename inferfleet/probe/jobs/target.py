"""The running service that a task of the probe works on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.llm.client import Client, Dialect
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.prompts import Script
from inferfleet.probe.loadgen.runner import LoadRunner
from inferfleet.probe.loadgen.sampler import Watcher
from inferfleet.probe.service.endpoint import Endpoint, endpoints
from inferfleet.probe.service.evidence import replica_file
from inferfleet.probe.stats.summary import USUAL_LIMITS

MAX_PATIENCE = 600


@dataclass(frozen=True)
class Target:
    """A running service, and how long to wait for it."""

    service: ServiceFolder
    # Each replica's restart count when the proof began.
    restarts: list[int]
    timeout: float
    # Takes a text and, where the work can be counted, how much is done and how much there is.
    report: Callable[..., None]
    # Patterns in the engine's log, each with what it means.
    failures: dict[str, str] = field(default_factory=dict)
    # For `verify` on one replica, while the others serve.
    only: int | None = None

    @property
    def endpoints(self) -> list[Endpoint]:
        every = endpoints(self.service)
        return every if self.only is None else [every[self.only]]

    def clients(self, dialect: dict[str, Any]) -> list[Client]:
        patience = min(self.timeout, MAX_PATIENCE)
        return [Client(where, Dialect(**dialect), patience) for where in self.endpoints]

    def runner(
        self,
        dialect: dict[str, Any],
        load: Mapping[str, int],
        folder: Path | None = None,
        meters: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> LoadRunner:
        """It keeps its records in `folder`. `meters` are the arguments of Watcher.of."""
        return LoadRunner(
            self.clients(dialect),
            Load(**load),
            Script(load["input_tokens"], load["output_tokens"]),
            self.report,
            Watcher.of(self.service, **(meters or {})),
            partial(replica_file, folder) if folder else None,
            limits or USUAL_LIMITS,
            list(self.service.secrets().values()),
        )
