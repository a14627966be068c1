"""Sends a load: in a closed loop, or in an open one whose arrivals do not wait for the server."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferfleet.probe.llm.client import Client, Record
from inferfleet.probe.loadgen.prompts import Script


@dataclass(frozen=True)
class Load:
    """What one replica is sent."""

    input_tokens: int
    output_tokens: int
    # The requests in flight. With a `rate` it is a cap, and None sets none.
    concurrency: int | None
    requests: int
    # Requests a second.
    rate: float | None = None


@dataclass(frozen=True)
class Lane:
    """The part of one replica's load that one process sends."""

    replica: int
    client: Client
    script: Script
    numbers: Sequence[int]
    # The most requests that it has in flight.
    slots: int
    # When each of the replica's requests is due, in seconds. Empty for a closed loop.
    schedule: Sequence[float] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)

    async def send(self, began: float, keep: Callable[[Record], None]) -> None:
        await (self._open_loop(began, keep) if self.schedule else self._closed_loop(keep))

    async def _closed_loop(self, keep: Callable[[Record], None]) -> None:
        unsent = iter(self.numbers)

        async def keep_one_in_flight() -> None:
            for number in unsent:
                line = self.script.line(self.client.dialect, number)
                keep(await self.client.generate(*line, **self.fields))

        senders = []
        for _ in range(self.slots):
            senders.append(asyncio.ensure_future(keep_one_in_flight()))
            # Or the first one's clock would run while thousands more are being prepared.
            await asyncio.sleep(0)
        await asyncio.gather(*senders)

    async def _open_loop(self, began: float, keep: Callable[[Record], None]) -> None:
        room, in_flight = asyncio.Semaphore(self.slots), set()

        async def send_one(line: tuple[Any, int], due: float) -> None:
            try:
                keep(await self.client.generate(*line, due, **self.fields))
            finally:
                room.release()

        def forget(task: asyncio.Future[None]) -> None:
            if not task.cancelled() and not task.exception():
                in_flight.discard(task)

        for number in self.numbers:
            line, due = self.script.line(self.client.dialect, number), began + self.schedule[number]
            await asyncio.sleep(due - time.perf_counter())
            await room.acquire()
            in_flight.add(task := asyncio.ensure_future(send_one(line, due)))
            task.add_done_callback(forget)
        await asyncio.gather(*in_flight)


def poisson_schedule(requests: int, rate: float, chance: random.Random) -> list[float]:
    """Poisson arrivals, given that there are just so many: chance does not change the rate."""
    return [0, *sorted(chance.uniform(0, requests / rate) for _ in range(requests - 1))]


def deal(
    clients: Sequence[Client], script: Script, load: Load, processes: int, **fields: Any
) -> list[list[Lane]]:
    """Each process's lanes. A replica's load is split only where processes outnumber replicas."""
    slots = min(load.concurrency or load.requests, load.requests)
    parts, lanes = min(math.ceil(processes / len(clients)), slots), []
    for replica, client in enumerate(clients):
        own = script.anew()
        schedule = poisson_schedule(load.requests, load.rate, random.Random()) if load.rate else ()
        for part in range(parts):
            numbers = [n for n in range(load.requests) if n % slots % parts == part]
            share = len(range(part, slots, parts))
            lanes.append(Lane(replica, client, own, numbers, share, schedule, fields))
    return [lanes[first::processes] for first in range(min(processes, len(lanes)))]
