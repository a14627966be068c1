"""Tells a replica that is hung from one that is busy.

A replica is asked for one token. While that request waits, any progress for other requests shows
that the replica is only busy. It is hung once there has been neither for the whole timeout.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from inferfleet.probe.host.replies import watching_output
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.llm.client import Client, Dialect
from inferfleet.probe.loadgen import metrics
from inferfleet.probe.service.endpoint import SHORT_PROMPT, Endpoint, endpoints
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import is_running, process_name

TICK_SECONDS = 1.0
# At most, between two readings of an engine's counters, and between two requests that fail.
PAUSE_SECONDS = 5
# A full queue may hold the request for any time.
_NO_LIMIT = 86_400
# The server has judged the request, so it is not the model that is at fault.
_REFUSALS = {*range(400, 500)} - {408, 429}


async def is_hung(
    service: ServiceFolder,
    replica: int,
    timeout: float,
    goes_on: Callable[[], bool],
    awaits_answer: bool = True,
) -> bool:
    """False as soon as `goes_on` is. Unless it `awaits_answer`, any progress ends the wait."""
    where, pause = endpoints(service)[replica], min(PAUSE_SECONDS, timeout / 4)
    client = Client(where, Dialect(**service.current_proof()["dialect"]), _NO_LIMIT)
    asking = [asyncio.ensure_future(_get_token(client, pause))]
    if await _ends_within_a_tick(asking):
        return False
    counted = asyncio.Event()
    counters = metrics.metrics_endpoints(service)[replica]
    reading = asyncio.ensure_future(_follow_counters(counters, pause, counted))
    # Ticks, and not the clock, so that a host which was suspended condemns nothing.
    quiet, most = 0, math.ceil(timeout / TICK_SECONDS)
    try:
        with watching_output(where.port) as has_output:
            while goes_on():
                has_progressed = has_output() or counted.is_set()
                counted.clear()
                quiet = 0 if has_progressed else quiet + 1
                if has_progressed and not awaits_answer:
                    break
                if quiet > most:
                    return True
                if quiet == most // 2 + 1:
                    # The engine may have lost the first request, and be idle.
                    asking.append(asyncio.ensure_future(_get_token(client, pause)))
                if await _ends_within_a_tick(asking):
                    break
        return False
    finally:
        for task in (*asking, reading):
            task.cancel()
        await asyncio.wait([*asking, reading])


def hung_replicas(layout: Layout, name: str, replicas: list[int], timeout: float) -> list[int]:
    """Those of `replicas` that are. One that is restarted meanwhile is not."""
    service = layout.service(name)

    async def look(replica: int) -> bool:
        process = process_name(process_state(service, replica).pid)
        return await is_hung(service, replica, timeout, lambda: is_running(process), False)

    async def look_at_all() -> list[bool]:
        return list(await asyncio.gather(*map(look, replicas)))

    return [replica for replica, hangs in zip(replicas, asyncio.run(look_at_all())) if hangs]


def read_load(layout: Layout, name: str, patience: float) -> list[dict[str, Any]]:
    """For each replica: requests `running` and `waiting`, and `tokens` so far, if it says."""
    names = {key: metrics.NAMES[key] for key in ("running", "waiting")}
    names["tokens"] = metrics.OUTPUT_TOKENS
    places = metrics.metrics_endpoints(layout.service(name))

    async def read_all() -> list[dict[str, Any]]:
        pages = (metrics.read_metrics(one, names, patience) for one in places)
        return list(await asyncio.gather(*pages))

    return asyncio.run(read_all())


async def _ends_within_a_tick(tasks: list[asyncio.Task[None]]) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def _get_token(client: Client, pause: float) -> None:
    while True:
        record = await client.generate(SHORT_PROMPT, 1)
        if not record.error or record.refused or record.status in _REFUSALS:
            return
        await asyncio.sleep(pause)


async def _follow_counters(where: Endpoint, pause: float, changed: asyncio.Event) -> None:
    """llama.cpp answers only between two steps, so a first answer that is late is progress too."""
    clock, last = asyncio.get_running_loop().time, None
    while True:
        asked = clock()
        if now := await metrics.read_metrics(where, metrics.PROGRESS, _NO_LIMIT):
            if now != last and (last or clock() - asked > TICK_SECONDS):
                changed.set()
            last = now
        await asyncio.sleep(pause)
