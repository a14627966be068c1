"""Runs one load after another on a set of replicas, and keeps each as a stage."""

from __future__ import annotations

import json
import os
import resource
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferfleet.probe.llm.client import Client
from inferfleet.probe.loadgen.load import Load, deal
from inferfleet.probe.loadgen.prompts import Script
from inferfleet.probe.loadgen.sampler import Observations, Watcher
from inferfleet.probe.loadgen.stages import Stage, summarize
from inferfleet.probe.loadgen.workers import Heartbeat, Lane, Ledger, Overloaded, run_lanes
from inferfleet.probe.masking import mask
from inferfleet.probe.quality.flaws import Reading, read_replies
from inferfleet.probe.stats.summary import USUAL_LIMITS
from inferfleet.probe.stats.tally import Tally

MAX_PROCESSES = 16
MAX_ENDINGS = 512
# The files of records: those behind the figures, and those of the stages that led up to them.
REQUESTS, TRIALS = "requests", "trials"


@dataclass
class LoadRunner:
    clients: Sequence[Client]
    load: Load
    script: Script
    # Takes a text, how much is done and how much there is.
    report: Callable[..., None]
    watcher: Watcher
    # Takes a kind of file and a replica. None keeps no files.
    path_of: Callable[[str, int], Path] | None = None
    limits: Mapping[str, float] = field(default_factory=lambda: USUAL_LIMITS)
    secrets: Collection[str] = field(default=(), repr=False)
    # Doubled whenever a process is overloaded, up to `most_processes`.
    processes: int = 1
    most_processes: int = field(default_factory=lambda: min(_cores(), MAX_PROCESSES))
    origin: float = field(default_factory=time.perf_counter)
    stages: int = 0
    # By replica, over all stages: its errors, and the endings of its latest replies.
    errors: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    endings: dict[int, deque[str]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=MAX_ENDINGS)), repr=False
    )

    def summarize(self, *stages: Stage) -> dict[str, Any]:
        return summarize(stages, self.limits, is_synthetic=not self.script.samples)

    def by_replica(self) -> list[Reading]:
        """What has been wrong with each replica's replies so far."""
        return [
            read_replies([mask(text, self.secrets) for text in self.endings[n]], self.errors[n])
            for n in range(len(self.clients))
        ]

    async def measure(self, load: Load, label: str, kind: str = TRIALS) -> Stage:
        """Send a load, and keep its records and telemetry."""
        files = self._files(kind)
        sizes = {path: path.stat().st_size for path in files.values()}
        while True:
            with suppress(Overloaded):
                async with self.watcher.watching(self.origin) as seen:
                    heartbeats = await self._send(load, self.script, label, files)
                break
            for path, size in sizes.items():
                os.truncate(path, size)
        self.keep_telemetry(seen)
        return self._stage(load, heartbeats, seen)

    async def follow(self, load: Load, lanes: Sequence[Lane], label: str) -> Stage:
        """Like `measure`, for lanes that have their own schedule. Each gets one process."""
        ledger = Ledger(self.origin, self.stages, self._files(REQUESTS), self.secrets)

        def count(done: int) -> None:
            self.report(label, done, max(done, len(lanes) * load.requests))

        async with self.watcher.watching(self.origin) as seen:
            heartbeats = await run_lanes([[lane] for lane in lanes], ledger, count, may_grow=False)
        self.keep_telemetry(seen)
        return self._stage(load, heartbeats, seen)

    async def exercise(self, load: Load, script: Script, label: str, **fields: Any) -> Stage:
        """Send a load, and keep no records or telemetry."""
        while True:
            with suppress(Overloaded):
                heartbeats = await self._send(load, script, label, {}, **fields)
                return self._stage(load, heartbeats, Observations())

    def keep_telemetry(self, seen: Observations) -> None:
        for replica, path in self._files("telemetry").items():
            rows = ({"stage": self.stages, **tick[replica]} for tick in seen.ticks)
            with path.open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows if len(row) > 2)

    def set_aside(self) -> None:
        """The stages behind the figures so far were only trials after all."""
        for kept, aside in zip(self._files(REQUESTS).values(), self._files(TRIALS).values()):
            with kept.open("r+b") as source, aside.open("ab") as target:
                target.writelines(source)
                source.truncate(0)

    async def _send(
        self, load: Load, script: Script, label: str, files: Mapping[int, Path], **fields: Any
    ) -> list[Heartbeat]:
        shares = deal(self.clients, script, load, self.processes, **fields)
        more = min(2 * self.processes, self.most_processes)
        streams = len(self.clients) * (load.concurrency or load.requests)
        ledger = Ledger(self.origin, self.stages, files, self.secrets)

        def count(done: int) -> None:
            self.report(label, done, len(self.clients) * load.requests)

        try:
            return await run_lanes(shares, ledger, count, self.processes < min(more, streams))
        except Overloaded:
            self.processes = more
            raise

    def _stage(self, load: Load, heartbeats: Sequence[Heartbeat], seen: Observations) -> Stage:
        by_replica = [
            Tally.of(one.tallies[n] for one in heartbeats if one.tallies and n in one.tallies)
            for n in range(len(self.clients))
        ]
        for replica, tally in enumerate(by_replica):
            self.errors[replica] += tally.errors
            for heartbeat in heartbeats:
                self.endings[replica] += heartbeat.endings.get(replica, ())
        self.stages += 1
        return Stage(
            number=self.stages - 1,
            load=load,
            tally=Tally.of(by_replica),
            silence=max(tally.longest_silence() for tally in by_replica),
            processes=len(heartbeats),
            busy=max(heartbeat.cpu_seconds / heartbeat.seconds for heartbeat in heartbeats),
            lag=max(heartbeat.lag for heartbeat in heartbeats),
            seen=seen,
        )

    def _files(self, kind: str) -> dict[int, Path]:
        if not self.path_of:
            return {}
        files = {replica: self.path_of(kind, replica) for replica in range(len(self.clients))}
        for path in files.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return files


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allow_many_streams() -> None:
    """Each takes a descriptor, and the usual soft limit is 1024. macOS refuses an endless one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (most, 10_240):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, most))
            return
