"""The slow work that verifies or measures a release, on all of its replicas at once."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from inferfleet.probe.errors import Failure, ReplicaFailure
from inferfleet.probe.jobs.bench import bench, harness
from inferfleet.probe.jobs.own_gates import run_command, send_request
from inferfleet.probe.jobs.target import Target
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.llm.ready import wait_until_generating
from inferfleet.probe.loadgen import warmup
from inferfleet.probe.loadgen.runner import REQUESTS, allow_many_streams
from inferfleet.probe.masking import mask
from inferfleet.probe.quality import drift, questions
from inferfleet.probe.quality.flaws import fault_in
from inferfleet.probe.quality.routes import lets_anyone_in, route_errors
from inferfleet.probe.records import Fingerprint, Job, Proof
from inferfleet.probe.service.endpoint import replica_tls
from inferfleet.probe.service.engine_logs import explain
from inferfleet.probe.service.supervisors import is_alive, process_state

WATCH_SECONDS = 0.5

T = TypeVar("T")


async def ready(
    target: Target,
    fixed_length: dict[str, Any],
    extra: dict[str, Any],
    quirks: dict[str, Any] | None = None,
) -> dict[str, Any]:
    if target.service.manifest().get("tls") and not replica_tls():
        raise Failure("it speaks TLS, and this host's Python was built without the ssl module.")
    waits = [
        wait_until_generating(endpoint, fixed_length, extra, target.timeout, target.report, quirks)
        for endpoint in target.endpoints
    ]
    return asdict((await _by_replica(waits))[0])


async def ask(
    target: Target,
    dialect: dict[str, Any],
    prompt: str,
    max_tokens: int,
    chat: bool,
    model: str | None = None,
) -> list[str]:
    named = {"extra": {**dialect["extra"], "model": model}} if model else {}
    clients = target.clients({**dialect, **named})
    return await _by_replica(questions.answer(one, prompt, max_tokens, chat) for one in clients)


async def examine(target: Target, dialect: dict[str, Any], check: dict[str, Any]) -> list[Any]:
    """Each replica's Verdict."""
    verdicts = await _by_replica(questions.put_check(one, check) for one in target.clients(dialect))
    return [one._replace(shown=_masked(target, one.shown)) for one in verdicts]


async def sample(target: Target, dialect: dict[str, Any], load: dict[str, int]) -> list[Any]:
    """Each replica's replies to the prompts by which garbled output is found."""
    return await _by_replica(questions.take_samples(one, load) for one in target.clients(dialect))


async def put_questions(
    target: Target, dialect: dict[str, Any], checks: list[dict[str, Any]], width: int
) -> list[str | None]:
    faults = await questions.put_questions(target.clients(dialect), checks, width, target.report)
    return [fault and _masked(target, fault) for fault in faults]


async def fingerprints(
    target: Target, dialect: dict[str, Any], route: str, width: int
) -> list[Fingerprint] | str:
    """Each replica's, or why there is none. A replica that has died of it is a failure."""
    clients = target.clients(dialect)
    try:
        await drift.require_logprobs(clients[0], route)
        return await _by_replica(drift.take_fingerprint(one, route, width) for one in clients)
    except Failure as failure:
        await _by_replica(map(drift.require_alive, clients))
        return _masked(target, str(failure))[:300]


async def try_routes(
    target: Target, dialect: dict[str, Any], routes: list[str], required: list[str]
) -> list[dict[str, str | None]]:
    return await _by_replica(route_errors(one, routes, required) for one in target.clients(dialect))


async def try_without_key(target: Target, dialect: dict[str, Any]) -> list[bool]:
    """Whether each replica that has a key answers without it."""
    keyed = (client for client in target.clients(dialect) if client.endpoint.key)
    return await _by_replica(map(lets_anyone_in, keyed))


async def account_for(target: Target, replica: int, fault: str) -> str:
    """A fault that the controller has found, with the replica's name and log."""
    return _explained(target, ReplicaFailure(fault, replica))


async def verify(target: Target, proof: Proof) -> dict[str, Any]:
    """Take a release that has started again through what its own proof asked, but for measuring."""
    quirks = dict(proof["dialect"])
    dialect = await ready(target, quirks.pop("fixed_length"), quirks.pop("extra"), quirks)
    summary = await warm_up(target, dialect, proof["workload"])
    earlier: Any = proof.get("under_load", {})
    for replica, reading in enumerate(summary["by_replica"]):
        if reading["errors"]:
            raise ReplicaFailure(f"its warm-up failed: {next(iter(reading['errors']))}", replica)
        if earlier.get("workload") == proof["workload"] and (fault := fault_in(reading, earlier)):
            raise ReplicaFailure(fault, replica)
    # After the load, which may leave an engine broken for good.
    for check in proof.get("answers", []):
        await _by_replica(questions.pass_check(client, check) for client in target.clients(dialect))
    samples = await sample(target, dialect, proof["workload"]) if "samples" in proof else []
    for replica, replies in enumerate(samples):
        if fault := questions.garble_complaint(replies, dialect["api"]):
            raise ReplicaFailure(fault, replica)
    return dialect


async def warm_up(target: Target, dialect: dict[str, Any], load: dict[str, int]) -> dict[str, Any]:
    runner = target.runner(dialect, load)
    return {**await warmup.warm_up(runner), "by_replica": runner.by_replica()}


async def benchmark(
    target: Target,
    dialect: dict[str, Any],
    load: dict[str, int],
    proof: str | None,
    words: int | None = None,
    meters: Mapping[str, Any] | None = None,
    limits: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The records are kept with `proof`, if one is named. `words` is the warm-up's finding."""
    folder = target.service.proof(proof) if proof else None
    if folder:
        for earlier in folder.glob("*.jsonl"):
            earlier.unlink()
    runner = target.runner(dialect, load, folder, meters, limits)
    runner.script = replace(runner.script, words=words or runner.script.words)
    stage = await runner.measure(runner.load, "requests", REQUESTS)
    return {**runner.summarize(stage), "limits": runner.limits, "by_replica": runner.by_replica()}


TASKS: dict[str, Callable[..., Awaitable[Any]]] = {
    task.__name__: task
    for task in (
        *(ready, ask, examine, sample, try_routes, try_without_key, account_for),
        *(warm_up, benchmark, verify, bench, harness, send_request, run_command),
        *(put_questions, fingerprints),
    )
}


def run_job(service: ServiceFolder, job: Job, report: Callable[..., None]) -> Any:
    target = Target(service, job["restarts"], job["timeout"], report, job["failures"])
    return run_task(target, job["task"], job["arguments"])


def run_task(target: Target, task: str, arguments: dict[str, Any]) -> Any:
    """Run a task while watching the engine, and give up as soon as it exits or restarts."""
    allow_many_streams()
    try:
        return asyncio.run(_watched(target, TASKS[task](target, **arguments)))
    except Failure as failure:
        raise Failure(_explained(target, failure)) from None


def _masked(target: Target, text: str) -> str:
    return mask(text, target.service.secrets().values())


def _explained(target: Target, failure: Failure) -> str:
    replica, text = 0, str(failure)
    if isinstance(failure, ReplicaFailure):
        replica = failure.replica
        if len(target.restarts) > 1 and not isinstance(failure, _EngineGone):
            text = f"replica {replica}: {text}"
    return explain(target.service, replica, text, target.failures)


async def _by_replica(work: Iterable[Awaitable[T]]) -> list[T]:
    """All at once. The first to fail says which replica it is."""

    async def one(replica: int, result: Awaitable[T]) -> T:
        try:
            return await result
        except Failure as failure:
            raise ReplicaFailure(str(failure), replica) from None

    return list(await asyncio.gather(*(one(*pair) for pair in enumerate(work))))


class _EngineGone(ReplicaFailure):
    """Its message names the replica already."""


async def _watched(target: Target, work: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(work)
    pids: list[int] = []
    while not task.done():
        await asyncio.wait([task], timeout=WATCH_SECONDS)
        # Asking the supervisor starts a program, so that is left while the same processes live.
        if task.done() or not pids or not all(map(is_alive, pids)):
            pids = await asyncio.to_thread(_check_engines, target)
    return task.result()


def _check_engines(target: Target) -> list[int]:
    """Return their pids."""
    pids = []
    for replica, restarts in enumerate(target.restarts):
        state = process_state(target.service, replica)
        if state.running and not is_alive(state.pid):
            # Its requests have already failed, but the supervisor has yet to say how it ended.
            time.sleep(WATCH_SECONDS)
            state = process_state(target.service, replica)
        if not state.running or state.restarts > restarts:
            who = f"replica {replica}" if len(target.restarts) > 1 else "the engine"
            how = f" ({state.last_exit})" if state.last_exit else ""
            raise _EngineGone(f"{who} exited{how}.", replica)
        pids.append(state.pid)
    return pids
