"""Tells a replica that is hung from one that is busy.

A replica is asked for one token. While that request waits, any progress for other requests shows
that the replica is only busy. It is hung once there has been neither for the whole timeout.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inferfleet.probe.commands import cpu_seconds
from inferfleet.probe.devices.usage import engine_processes
from inferfleet.probe.host.replies import watching_output
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.llm.client import Client, Dialect
from inferfleet.probe.loadgen import metrics
from inferfleet.probe.service.endpoint import SHORT_PROMPT, Endpoint, endpoints, is_healthy
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import is_running, passed_proof, process_name

TICK_SECONDS = 1.0
# At most, between two readings of an engine's counters, and between two requests that fail.
PAUSE_SECONDS = 5
# On the CPU one step of a long prompt may take minutes. It gets so many timeouts, while the engine
# takes at least this share of a core.
LONGEST_STEP, WORKING_SHARE = 10, 0.1
# A full queue may hold the request for any time.
_NO_LIMIT = 86_400
# The server has judged the request, so it is not the model that is at fault.
_REFUSALS = {*range(400, 500)} - {408, 429}


@dataclass
class _Signs:
    """What the requests and the readings have shown so far."""

    has_errors: bool = False
    counters: dict[str, float] | None = None
    has_counted: bool = False
    # llama.cpp answers for its counters only between two steps.
    awaits_counters: bool = False

    def take_progress(self, has_output: bool | None) -> bool:
        """Bytes may be errors that others have waited for. Counters tell, where there are any."""
        has_counted, self.has_counted = self.has_counted, False
        return has_counted or bool(has_output and not (self.has_errors and self.counters))


async def is_hung(
    service: ServiceFolder,
    replica: int,
    timeout: float,
    goes_on: Callable[[], bool],
    awaits_answer: bool = True,
) -> bool:
    """False as soon as `goes_on` is. Unless it `awaits_answer`, any progress ends the wait."""
    where, pause, signs = endpoints(service)[replica], min(PAUSE_SECONDS, timeout / 4), _Signs()
    client = Client(where, Dialect(**passed_proof(service)["dialect"]), _NO_LIMIT)
    asking = [asyncio.ensure_future(_get_token(client, pause, signs))]
    if await _ends_within_a_tick(asking):
        return False
    counters = metrics.metrics_endpoints(service)[replica]
    reading = asyncio.ensure_future(_follow_counters(counters, pause, signs))
    # Ticks, and not the clock, so that a host which was suspended condemns nothing.
    quiet, most = 0, math.ceil(timeout / TICK_SECONDS)
    try:
        with watching_output(where.port) as has_output:
            while goes_on():
                output = has_output()
                quiet = 0 if signs.take_progress(output) else quiet + 1
                if not (quiet or awaits_answer):
                    break
                is_overdue = quiet > most and (quiet - 1) % most == 0
                if is_overdue and await _is_in_a_step(service, replica, signs, quiet / most):
                    continue
                if is_overdue:
                    is_blind = output is None and not signs.counters
                    return not (is_blind and await asyncio.to_thread(is_healthy, where))
                if quiet == most // 2 + 1:
                    # The engine may have lost the first request, and be idle.
                    asking.append(asyncio.ensure_future(_get_token(client, pause, signs)))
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


async def _is_in_a_step(
    service: ServiceFolder, replica: int, signs: _Signs, timeouts: float
) -> bool:
    gives_no_sign = signs.awaits_counters or not signs.counters
    return gives_no_sign and timeouts < LONGEST_STEP and await _computes(service, replica)


async def _computes(service: ServiceFolder, replica: int) -> bool:
    """With cards this says nothing, as a process spins while it waits for one that hangs."""
    if service.manifest().get("cards"):
        return False
    pids = engine_processes(service, replica, process_state(service, replica).pid)
    before = cpu_seconds(pids)
    await asyncio.sleep(TICK_SECONDS)
    after = cpu_seconds(pids)
    return (
        before is not None and after is not None and after - before > WORKING_SHARE * TICK_SECONDS
    )


async def _ends_within_a_tick(tasks: list[asyncio.Task[None]]) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def _get_token(client: Client, pause: float, signs: _Signs) -> None:
    while True:
        record = await client.generate(SHORT_PROMPT, 1)
        if not record.error or record.refused or record.status in _REFUSALS:
            return
        signs.has_errors = True
        await asyncio.sleep(pause)


async def _follow_counters(where: Endpoint, pause: float, signs: _Signs) -> None:
    """llama.cpp answers only between two steps, so a first answer that is late is progress too."""
    clock = asyncio.get_running_loop().time
    while True:
        asked, signs.awaits_counters = clock(), True
        now = await metrics.read_metrics(where, metrics.PROGRESS, _NO_LIMIT)
        signs.awaits_counters = False
        if now:
            is_new = now != signs.counters if signs.counters else clock() - asked > TICK_SECONDS
            signs.counters, signs.has_counted = now, signs.has_counted or is_new
        await asyncio.sleep(pause)
