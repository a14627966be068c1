"""The slow work that proves a release, done on all of a service's replicas at once."""

from __future__ import annotations

import asyncio
import json
import resource
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from inferfleet.probe.client import Client, Dialect, Record
from inferfleet.probe.endpoint import endpoints
from inferfleet.probe.engine_logs import explain
from inferfleet.probe.errors import Failure
from inferfleet.probe.evidence import records_file
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.load import Load, run_load
from inferfleet.probe.logs import mask
from inferfleet.probe.metrics import read_counters, speculation_figures
from inferfleet.probe.ready import wait_until_generating
from inferfleet.probe.summary import summarize
from inferfleet.probe.supervisors import is_alive, process_state

WATCH_SECONDS = 0.5
MAX_PATIENCE = 600


@dataclass(frozen=True)
class Subject:
    """A running service, and how long to wait for it."""

    service: ServiceFolder
    # Each replica's restart count when the proof began.
    restarts: list[int]
    timeout: float
    # Takes a text and, where the work can be counted, how much is done and how much there is.
    report: Callable[..., None]
    # Patterns in the engine's log, each with what it means.
    failures: dict[str, str] = field(default_factory=dict)

    def clients(self, dialect: dict[str, Any]) -> list[Client]:
        patience = min(self.timeout, MAX_PATIENCE)
        return [Client(where, Dialect(**dialect), patience) for where in endpoints(self.service)]


async def ready(
    subject: Subject,
    fixed_length: dict[str, Any],
    extra: dict[str, Any],
    quirks: dict[str, Any] | None = None,
) -> dict[str, Any]:
    timeout, report = subject.timeout, subject.report
    waits = [
        wait_until_generating(endpoint, fixed_length, extra, timeout, report, quirks)
        for endpoint in endpoints(subject.service)
    ]
    return asdict((await asyncio.gather(*waits))[0])


async def ask(
    subject: Subject, dialect: dict[str, Any], prompt: str, max_tokens: int, chat: bool
) -> list[str]:
    clients = subject.clients(dialect)
    replies = await asyncio.gather(*(client.ask(prompt, max_tokens, chat) for client in clients))
    for record, _ in replies:
        if record.error:
            raise Failure(f"no answer to {json.dumps(prompt, ensure_ascii=False)}: {record.error}")
    return [text for _, text in replies]


async def warm_up(
    subject: Subject, dialect: dict[str, Any], load: dict[str, int]
) -> dict[str, Any]:
    """One round that samples, since engines compile the sampler on first use, then one as is."""
    one_round = replace(Load(**load), requests=load["concurrency"])
    sampled = await _load_all(subject, dialect, one_round, "sampled round", temperature=0.7)
    plain = await _load_all(subject, dialect, one_round, "plain round")
    return summarize([record for records in sampled + plain for record in records], one_round)


async def benchmark(
    subject: Subject,
    dialect: dict[str, Any],
    load: dict[str, int],
    proof: str,
    speculation: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`speculation` names the engine's two counters, and the port of each replica's metrics."""
    before = await read_counters(subject.service, **speculation) if speculation else None
    by_replica = await _load_all(subject, dialect, Load(**load), "requests")
    after = await read_counters(subject.service, **speculation) if speculation else None
    pooled = [record for records in by_replica for record in records]
    began = min(record.start for record in pooled)
    for replica, records in enumerate(by_replica):
        rows = (asdict(replace(record, start=round(record.start - began, 6))) for record in records)
        path = records_file(subject.service, proof, replica)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"max_concurrency": load["concurrency"], **summarize(pooled, Load(**load))}
    return {**summary, **speculation_figures(before, after)}


async def _load_all(
    subject: Subject, dialect: dict[str, Any], load: Load, label: str, **fields: Any
) -> list[list[Record]]:
    clients = subject.clients(dialect)
    done, total = 0, load.requests * len(clients)
    secrets = subject.service.secrets().values()

    def count() -> None:
        nonlocal done
        done += 1
        subject.report(label, done, total)

    def masked(record: Record) -> Record:
        return replace(record, error=record.error and mask(record.error, secrets))

    runs = await asyncio.gather(*(run_load(client, load, count, **fields) for client in clients))
    return [[masked(record) for record in records] for records in runs]


TASKS: dict[str, Callable[..., Awaitable[Any]]] = {
    task.__name__: task for task in (ready, ask, warm_up, benchmark)
}


def run_task(subject: Subject, task: str, arguments: dict[str, Any]) -> Any:
    """Run a task while watching the engine, and give up as soon as it exits or restarts."""
    # Each stream takes a descriptor, and the usual soft limit is 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        return asyncio.run(_watched(subject, TASKS[task](subject, **arguments)))
    except Failure as failure:
        replica = failure.replica if isinstance(failure, _EngineGone) else 0
        raise Failure(explain(subject.service, replica, str(failure), subject.failures)) from None


class _EngineGone(Failure):
    def __init__(self, message: str, replica: int) -> None:
        super().__init__(message)
        self.replica = replica


async def _watched(subject: Subject, work: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=WATCH_SECONDS)
        # In a thread, so that asking systemd does not delay the timing of streams.
        await asyncio.to_thread(_check_engines, subject)
    return task.result()


def _check_engines(subject: Subject) -> None:
    for replica, restarts in enumerate(subject.restarts):
        state = process_state(subject.service, replica)
        if state.running and not is_alive(state.pid):
            # Its requests have already failed, but the supervisor has yet to say how it ended.
            time.sleep(WATCH_SECONDS)
            state = process_state(subject.service, replica)
        if not state.running or state.restarts > restarts:
            who = f"replica {replica}" if len(subject.restarts) > 1 else "the engine"
            how = f" ({state.last_exit})" if state.last_exit else ""
            raise _EngineGone(f"{who} exited{how}.", replica)
