"""The tasks of `bench`: our own benchmark, or the user's command. Each leaves a record behind.

A record has the shape of a proof. It is on the host from the start, so that whatever has been
measured can be collected though the controller or the engine has gone.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from inferfleet.probe.commands import as_engine, session_members
from inferfleet.probe.errors import Failure, ReplicaFailure
from inferfleet.probe.files import read_json
from inferfleet.probe.jobs.target import Target
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.llm.client import Client
from inferfleet.probe.loadgen.mlperf.benchmark import LoadGenBenchmark
from inferfleet.probe.loadgen.scenarios import Benchmark
from inferfleet.probe.loadgen.warmup import warm_up
from inferfleet.probe.service import evidence
from inferfleet.probe.service.logs import telling_lines
from inferfleet.probe.service.supervisors import mask_secrets, tail
from inferfleet.probe.stats.telemetry import telemetry_figures


async def bench(
    target: Target, record: dict[str, Any], plan: dict[str, Any], **settings: Any
) -> dict[str, Any]:
    """`plan` has the arguments of a Benchmark or of LoadGen's, and `settings` its runner's."""
    service = target.service
    runner = target.runner(record["dialect"], record["workload"], service.bench, **settings)
    samples = read_json(service.bench / evidence.BENCH_PROMPTS).get("samples", ())
    (service.bench / evidence.BENCH_PROMPTS).unlink(missing_ok=True)
    runner.script = replace(runner.script, samples=samples)
    with _on_record(service, record):
        record["warm_up"] = await warm_up(runner)
        for replica, errors in runner.errors.items():
            if errors:
                raise ReplicaFailure(f"its warm-up failed: {errors.most_common(1)[0][0]}", replica)
        benchmark = (LoadGenBenchmark.of if "loadgen" in plan else Benchmark)(runner, **plan)
        record["benchmark"] = benchmark.found
        await benchmark.run()
    return {**record, "by_replica": runner.by_replica()}


async def harness(
    target: Target,
    record: dict[str, Any],
    env: list[dict[str, str]],
    timeout: float,
    **settings: Any,
) -> dict[str, Any]:
    """Run the user's command for each replica at once, with its `env` and the engine's rights."""
    service, command = target.service, record["command"]
    runner = target.runner(record["dialect"], record["workload"], service.bench, **settings)
    target.report("its own command")
    with _on_record(service, record):
        try:
            async with runner.watcher.watching(runner.origin, own_traffic=False) as seen:
                running = [
                    _start(service, replica, client, command["argv"], env[replica])
                    for replica, client in enumerate(runner.clients)
                ]
                began = time.monotonic()
                while any(process.poll() is None for process in running):
                    if time.monotonic() - began > timeout:
                        break
                    await asyncio.sleep(0.1)
                seconds, statuses = time.monotonic() - began, [one.poll() for one in running]
        finally:
            for pid in set(session_members(os.getpid())) - {os.getpid()}:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        runner.keep_telemetry(seen)
        command.update(duration=seconds, statuses=statuses)
        if telemetry := telemetry_figures([seen.ticks], seconds, tokens=0):
            command["telemetry"] = telemetry
        for replica, status in enumerate(statuses):
            if status != 0:
                late = f"outlasted bench.timeout, {timeout:g} s"
                how = late if status is None else f"exited with {status}"
                output = mask_secrets(service, tail(evidence.harness_log(service, replica)))
                raise Failure("\n  ".join([f"bench.command {how}.", *telling_lines(output)]))
    return record


def _start(
    service: ServiceFolder, replica: int, client: Client, argv: Sequence[str], env: dict[str, str]
) -> subprocess.Popen[bytes]:
    endpoint, manifest = client.endpoint, service.manifest()
    values = {"url": endpoint.origin, "port": str(endpoint.port), "model_id": client.dialect.model}
    argv = [re.sub(r"\{(url|port|model_id)\}", lambda name: values[name[1]], word) for word in argv]
    keys = dict.fromkeys(("API_KEY", "OPENAI_API_KEY"), endpoint.key) if endpoint.key else {}
    runtime = manifest["runtime"]
    stored = runtime.get("id") and str(service.layout.stored("runtimes", runtime["id"]))
    folder = evidence.harness_folder(service, replica)
    has_home = service.layout.supervisor == "systemd"
    env = {**({"HOME": str(service.layout.home)} if has_home else {}), **env, **keys}
    rights = as_engine(service.layout, runtime.get("path") or stored, env)
    with evidence.harness_log(service, replica).open("wb") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            return subprocess.Popen(argv, cwd=folder, **streams, **rights)
        except OSError as error:
            raise Failure(f"bench.command cannot run {argv[0]}: {error.strerror}.") from None


@contextmanager
def _on_record(service: ServiceFolder, record: dict[str, Any]) -> Iterator[None]:
    def save(outcome: str) -> None:
        record["outcome"] = outcome
        draft = service.bench / f".{evidence.BENCH_RECORD}"
        draft.write_text(json.dumps(record))
        draft.replace(service.bench / evidence.BENCH_RECORD)

    save("unfinished")
    try:
        yield
    except BaseException:
        save("failed")
        raise
    save("finished")
