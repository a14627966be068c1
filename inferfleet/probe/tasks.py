"""The slow work that proves a release, done on all of a service's replicas at once."""

from __future__ import annotations

import asyncio
import json
import resource
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from inferfleet.probe.asking import answer, garble_complaint, pass_check, take_samples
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
from inferfleet.probe.traffic import requests_of_others

WATCH_SECONDS = 0.5
MAX_PATIENCE = 600
SIGHTING_SECONDS = 0.05
OTHERS_SHARE = 0.1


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
    return list(await asyncio.gather(*(answer(one, prompt, max_tokens, chat) for one in clients)))


async def sample(subject: Subject, dialect: dict[str, Any], load: dict[str, int]) -> list[Any]:
    """Each replica's replies to the prompts by which garbled output is found."""
    clients = subject.clients(dialect)
    return list(await asyncio.gather(*(take_samples(client, load) for client in clients)))


async def verify(subject: Subject, proof: dict[str, Any]) -> dict[str, Any]:
    """Take a release that has started again through what its own proof asked, but for measuring."""
    quirks = {key: value for key, value in proof["dialect"].items() if key != "model"}
    dialect = await ready(subject, quirks.pop("fixed_length"), quirks.pop("extra"), quirks)
    for check in proof.get("answers", []):
        await asyncio.gather(*(pass_check(client, check) for client in subject.clients(dialect)))
    for replies in await sample(subject, dialect, proof["workload"]) if "samples" in proof else ():
        if fault := garble_complaint(replies, dialect["api"]):
            raise Failure(fault)
    summary = await warm_up(subject, dialect, proof["workload"])
    if summary["failed"]:
        raise Failure(f"its warm-up failed: {next(iter(summary['error_counts']))}")
    return dialect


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
    proof: str | None,
    speculation: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """`speculation` names the engine's two counters, and the port of each replica's metrics.

    The records are kept with `proof`, if one is named.
    """
    before = await read_counters(subject.service, **speculation) if speculation else None
    loading = asyncio.ensure_future(_load_all(subject, dialect, Load(**load), "requests"))
    other_traffic = await _sees_others(subject.service, loading)
    by_replica = await loading
    after = await read_counters(subject.service, **speculation) if speculation else None
    pooled = [record for records in by_replica for record in records]
    began = min(record.start for record in pooled)
    for replica, records in enumerate(by_replica) if proof else ():
        rows = (asdict(replace(record, start=round(record.start - began, 6))) for record in records)
        path = records_file(subject.service, proof or "", replica)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"max_concurrency": load["concurrency"], **summarize(pooled, Load(**load))}
    if other_traffic is not None:
        summary["other_traffic"] = other_traffic
    return {**summary, **speculation_figures(before, after)}


async def _sees_others(service: ServiceFolder, loading: asyncio.Future[Any]) -> bool | None:
    """Whether others' requests are under way for more of the time than health checks would be."""
    ports, sightings = service.manifest()["ports"], []
    while not loading.done():
        began = time.perf_counter()
        requests = requests_of_others(ports, quiet_ms=int(1000 * SIGHTING_SECONDS))
        if requests is None:
            return None
        sightings.append(bool(requests))
        # Among thousands of streams a look takes long, and must not take the client's time.
        await asyncio.wait(
            [loading], timeout=max(SIGHTING_SECONDS, 50 * (time.perf_counter() - began))
        )
    return sum(sightings) >= max(2, OTHERS_SHARE * len(sightings))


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
    task.__name__: task for task in (ready, ask, sample, warm_up, benchmark, verify)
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
