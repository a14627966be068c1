"""Carries out `inferfleet load`, and writes its results as a run of one host."""

import asyncio
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from inferfleet.artifacts.loadgen import installed_loadgen
from inferfleet.cli.load import target
from inferfleet.cli.load.interruption import Interruption
from inferfleet.cli.options import handling_signals, warn
from inferfleet.errors import Failure
from inferfleet.probe.llm.client import Client
from inferfleet.probe.loadgen.load import Load
from inferfleet.probe.loadgen.mlperf.benchmark import LoadGenBenchmark
from inferfleet.probe.loadgen.prompts import Script
from inferfleet.probe.loadgen.runner import LoadRunner, allow_many_streams
from inferfleet.probe.loadgen.sampler import Watcher
from inferfleet.probe.loadgen.scenarios import Benchmark
from inferfleet.probe.loadgen.warmup import warm_up
from inferfleet.probe.masking import mask
from inferfleet.probe.records import Proof
from inferfleet.probe.service.endpoint import TASK_APIS, USUAL_BASE, Endpoint, field_problem
from inferfleet.probe.stats.presets import PRESETS
from inferfleet.probe.stats.summary import USUAL_LIMITS
from inferfleet.probe.stats.tally import Tally
from inferfleet.results.analysis.verdicts import print_verdicts
from inferfleet.results.control_codes import printable
from inferfleet.results.report import write_reports
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import (
    REPORT,
    RESULTS,
    new_run_id,
    summary_of,
    write_run,
    write_summary,
)
from inferfleet.results.storage.reader import Measured, read_run
from inferfleet.results.terminal.table import plain_console

if TYPE_CHECKING:
    from inferfleet.fleet.inputs.samples import Samples

SERVICE = "load"
USUAL_SECONDS = 30


@dataclass(frozen=True)
class Options:
    url: str
    model: str | None
    input_tokens: int | None
    output_tokens: int
    concurrency: int | None
    rate: float | None
    requests: int | None
    api: str | None
    prompts: Path | None
    request: dict[str, Any]
    scenario: str | None
    ttft_ms: float | None
    tpot_ms: float | None
    seconds: float | None
    sweep: list[int]
    repeats: int
    warm_up: bool
    key_env: str | None
    timeout: float
    processes: int | None
    out: Path | None
    as_json: bool
    loadgen: str | None = None
    preset: str | None = None
    cost_per_hour: float | None = None

    def load(self, api: str) -> Load:
        generates = api not in TASK_APIS.values()
        if generates and not self.output_tokens:
            raise Failure("--output-tokens 0 is for embeddings. Add --api embeddings.")
        if self.loadgen and not (generates and self.output_tokens > 1):
            raise Failure("LoadGen times replies of two tokens or more. Remove --loadgen.")
        width = self.concurrency or (None if self.rate else 4)
        seconds = (self.loadgen and self.seconds) or USUAL_SECONDS
        usual = math.ceil(seconds * self.rate) if self.rate else 4 * (width or 1)
        tokens_out = self.output_tokens if generates else 0
        return Load(self.input_tokens or 128, tokens_out, width, self.requests or usual, self.rate)

    @property
    def stated_limits(self) -> dict[str, float]:
        given = {"ttft_ms": self.ttft_ms, "tpot_ms": self.tpot_ms}
        return PRESETS.get(self.preset or "", {}) | {key: ms for key, ms in given.items() if ms}

    @property
    def limits(self) -> dict[str, float]:
        return self.stated_limits or USUAL_LIMITS

    def benchmark(self, runner: LoadRunner) -> Benchmark:
        if self.loadgen:
            return LoadGenBenchmark.of(runner, self.loadgen, sweep=self.sweep, seconds=self.seconds)
        return Benchmark(runner, self.scenario or "offline", self.sweep, self.repeats, self.seconds)


def run(options: Options) -> int:
    """Returns the exit status."""
    started, began, run_id = datetime.now(UTC), time.monotonic(), new_run_id()
    folder = options.out or RESULTS / run_id
    for key, value in options.request.items():
        if problem := field_problem(key, value):
            raise Failure(f"--request: {problem}")
    if options.model and options.request.get("model", options.model) != options.model:
        raise Failure("--model and --request name different models. Give one of them.")
    if (folder / "run.json").exists() or any(folder.glob(f"*/{SERVICE}")):
        raise Failure(f"{folder} already holds a run. Give --out a new folder.")
    if options.loadgen:
        installed_loadgen()
    record: dict[str, Any] = {"run": run_id}
    samples = _read_prompts(options)
    endpoint, implied = target.find_server(options.url, options.key_env)
    result = ServiceResult(endpoint.name or "", SERVICE, "serving", proof=cast(Proof, record))
    place = folder / result.host / SERVICE
    allow_many_streams()
    interruption = Interruption()
    with handling_signals(interruption.note):
        try:
            with _progress() as report:
                if not implied:
                    endpoint = (
                        interruption.run(target.find_base(endpoint, options.timeout)) or endpoint
                    )
                api = options.api or implied
                interruption.run(_measure(options, endpoint, api, samples, place, record, report))
        except Failure as failure:
            raise Failure(printable(mask(str(failure), [endpoint.key or ""]))) from None
        except OSError as error:
            raise Failure(f"cannot write {error.filename}: {error.strerror}. Give --out.") from None
        if "workload" not in record:
            return interruption.status
        if options.cost_per_hour:
            record["benchmark"]["cost_per_hour"] = options.cost_per_hour
        is_valid = result.figures.get("loadgen", {}).get("valid", True)
        status = interruption.status or int(bool(result.figures["failed"]) or not is_valid)
        url = endpoint.origin + (endpoint.prefix + endpoint.base_path).removesuffix(USUAL_BASE)
        service = {"url": url, "results": run_id, "limits": options.stated_limits}
        facts = {
            "inferfleet": version("inferfleet"),
            "playbooks": [],
            "started": started.isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - began, 3),
            "outcome": {0: "succeeded", 1: "failed"}.get(status, "interrupted"),
            "hosts": {result.host: {"services": {SERVICE: service}}},
        }
        write_summary(place, result)
        write_run(folder, facts)
    write_reports(results := read_run(folder))
    # After a hang-up there may be no terminal to tell.
    with suppress(OSError) if interruption.status else nullcontext():
        console = plain_console(sys.stderr if options.as_json else sys.stdout)
        print_verdicts(console, results)
        console.print(f"Report: {folder / REPORT}", soft_wrap=True)
        if options.as_json:
            print(json.dumps(summary_of(result), indent=2))
    return status


async def _measure(
    options: Options,
    endpoint: Endpoint,
    given_api: str | None,
    samples: "Samples | None",
    folder: Path,
    record: dict[str, Any],
    report: Callable[..., None],
) -> None:
    api = given_api or "completions"
    load = options.load(api)
    named = options.model or options.request.get("model") or ("tgi" if api == "tgi" else None)
    models = [named] if named else await target.list_models(endpoint, options.timeout)
    client = Client(endpoint, target.dialect_of(api, models[0], options.request), options.timeout)
    if samples and samples.histories and not given_api and await target.has_chat(client):
        client = replace(client, dialect=replace(client.dialect, chat=True))
    script = Script(load.input_tokens, load.output_tokens, samples.samples if samples else ())
    client, script = await target.try_out(
        client, script, load, may_chat=not given_api, listed=models
    )
    if samples:
        sent = samples.as_sent(client.dialect.chat, load.output_tokens)
        record.update(prompts=sent.identity, caveats=sent.notes)
        for note in sent.notes:
            warn(note)

    def path_of(kind: str, replica: int) -> Path:
        return folder / f"replica-{replica}" / f"{kind}.jsonl"

    watcher, secrets = Watcher([endpoint]), [endpoint.key or ""]
    runner = LoadRunner([client], load, script, report, watcher, path_of, options.limits, secrets)
    if options.processes:
        runner.processes = runner.most_processes = options.processes
    workload = {key: value for key, value in asdict(load).items() if key != "rate" or value}
    record.update(dialect=asdict(client.dialect), workload=workload)
    benchmark = options.benchmark(runner)
    try:
        if options.warm_up:
            record["warm_up"] = await warm_up(runner)
        record["benchmark"] = await benchmark.run()
    except asyncio.CancelledError:
        tally = Tally.of(Measured("", {}, folder).recorded)
        record.update(benchmark=benchmark.cut_short(tally), outcome="interrupted")
        raise


def _read_prompts(options: Options) -> "Samples | None":
    if not options.prompts:
        return None
    # Imported here, as it brings the fleet file's models with it.
    from inferfleet.fleet.inputs.samples import read_samples

    try:
        return read_samples(options.prompts, options.input_tokens)
    except OSError as error:
        raise Failure(f"cannot read {options.prompts}: {error.strerror}.") from None


@contextmanager
def _progress() -> Iterator[Callable[..., None]]:
    """One line that is rewritten. A bar of rich's would bring a thread into the client's forks."""

    def show(text: str = "", done: int | None = None, total: int | None = None) -> None:
        if sys.stderr.isatty():
            count = f": {done:,}/{total:,}" if total else ""
            print(f"\r{text}{count}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show()
