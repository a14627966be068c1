"""Watches a host while it is measured: its cards, its engines, their logs and other traffic."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from inferfleet.probe.devices.cards import CardMeter
from inferfleet.probe.layout import CACHES, ServiceFolder
from inferfleet.probe.loadgen.metrics import NAMES, metrics_endpoints, read_metrics
from inferfleet.probe.loadgen.other_traffic import TrafficMonitor
from inferfleet.probe.service.endpoint import Endpoint
from inferfleet.probe.service.ranks import peers_of, rank_cards
from inferfleet.probe.service.tailing import read_logs
from inferfleet.probe.stats.telemetry import Tick

SAMPLE_SECONDS = 1

# What vLLM, its Gaudi plug-in and torch say when they meet a shape that they have not compiled.
_COMPILING = re.compile(
    r"was not warmed-up!|was not prepared\. Adding new bucket|JIT compilation during inference"
    r"|Recompiling function"
)


@dataclass
class Observations:
    """During one stage."""

    ticks: list[Tick] = field(default_factory=list)
    # None where nobody looked, or the kernel will not say.
    other_traffic: bool | None = None
    # The sign that an engine compiled.
    compiled: str | None = None


@dataclass
class Watcher:
    """Without a `service`, as for a server that is only a URL, it sees the metrics alone."""

    metrics: Sequence[Endpoint]
    service: ServiceFolder | None = None
    meter: CardMeter | None = None
    names: Mapping[str, Sequence[str]] = field(default_factory=lambda: NAMES)

    @classmethod
    def of(
        cls,
        service: ServiceFolder,
        cards: dict[str, Any] | None = None,
        speculation: Sequence[str] = (),
    ) -> Watcher:
        """`cards` makes a CardMeter. `speculation` counts accepted tokens, then drafted ones."""
        counters = zip(("accepted_tokens", "draft_tokens"), ([name] for name in speculation))
        meter = CardMeter(**cards) if cards and service.manifest().get("cards") else None
        return cls(metrics_endpoints(service), service, meter, {**NAMES, **dict(counters)})

    @asynccontextmanager
    async def watching(
        self, origin: float, own_traffic: bool = True
    ) -> AsyncIterator[Observations]:
        """Others' requests can be told apart only if the load is the probe's `own_traffic`."""
        seen, monitor = Observations(), None
        if self.service and own_traffic:
            monitor = TrafficMonitor(self.service.manifest()["ports"])
        cursors, cached = self._read_logs({})["cursors"], self._cached_files()
        seen.ticks.append(await self._tick(origin))

        async def keep_sampling() -> None:
            while True:
                await asyncio.sleep(SAMPLE_SECONDS)
                seen.ticks.append(await self._tick(origin))

        tasks = [asyncio.ensure_future(keep_sampling())]
        if monitor:
            tasks.append(asyncio.ensure_future(monitor.keep_looking()))
        try:
            yield seen
        finally:
            for task in tasks:
                task.cancel()
        seen.ticks.append(await self._tick(origin))
        seen.other_traffic = monitor.conclude() if monitor else None
        seen.compiled = self._sign_of_compiling(cursors, cached)

    async def _tick(self, origin: float) -> Tick:
        moment = round(time.perf_counter() - origin, 3)
        pages = asyncio.gather(*(read_metrics(endpoint, self.names) for endpoint in self.metrics))
        try:
            cards, workers = await asyncio.gather(self._own_cards(), self._workers_cards())
            rows = [{"time": moment, "engine": page} for page in await pages]
        finally:
            pages.cancel()
        held = self.service.manifest().get("cards", []) if self.service else []
        for row, own in zip(rows, held):
            if cards.keys() & set(map(str, own)):
                row["cards"] = {str(card): cards.get(str(card), {}) for card in own}
            row["workers"] = workers
        return [{key: value for key, value in row.items() if value != {}} for row in rows]

    async def _own_cards(self) -> dict[str, Any]:
        return await asyncio.to_thread(self.meter.sample) if self.meter else {}

    async def _workers_cards(self) -> dict[str, Any]:
        """By host, for a replica that spans several."""
        if not (self.service and self.meter):
            return {}
        peers = peers_of(self.service)
        asking = (asyncio.to_thread(rank_cards, self.service, at) for at in peers.values())
        return dict(zip(peers, await asyncio.gather(*asking)))

    def _read_logs(self, cursors: dict[str, Any]) -> dict[str, Any]:
        if not self.service:
            return {"lines": {}, "cursors": {}}
        return read_logs(self.service.layout, [self.service.name], cursors, backlog=0)

    def _cached_files(self) -> int:
        if not (self.service and (cache := self.service.manifest().get("cache"))):
            return 0
        return sum(len(files) for *_, files in os.walk(self.service.layout.stored(CACHES, cache)))

    def _sign_of_compiling(self, cursors: dict[str, Any], cached: int) -> str | None:
        logs = self._read_logs(cursors)["lines"].values()
        if line := next((line for log in logs for line in log if _COMPILING.search(line)), None):
            return f'its log says "{line.strip()[-200:]}"'
        added = self._cached_files() - cached
        return f"its cache of compiled graphs has {added} more files" if added > 0 else None
