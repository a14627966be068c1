"""What `bench` asks of a service."""

from collections.abc import Mapping
from typing import Any

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Fleet, Service
from inferfleet.fleet.inputs.samples import Samples, read_samples


def samples_of(service: Service) -> Samples | None:
    """An engine is sized for the workload's prompts, so where those are stated, none is longer."""
    path, workload = service.bench.prompts, service.workload
    longest = workload.input_tokens if "input_tokens" in workload.model_fields_set else None
    try:
        return read_samples(path, longest) if path else None
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}. Paths start at the fleet file."
        raise SettingError(message, "bench", "prompts") from None


def runner_settings(service: Service, kind: str, engine: str | None = None) -> dict[str, Any]:
    """For probe/jobs/target.py. `engine` is the one that runs, if that may not be the service's."""
    counters = ENGINES.get(engine or "", ENGINES[service.engine]).speculation_counters
    meters = {"cards": ACCELERATORS[kind].meter, "speculation": counters}
    return {"meters": meters, "limits": service.workload.limits.given}


def bench_dialect(service: Service, proved: Mapping[str, Any]) -> dict[str, Any]:
    """What the gates found the server to accept, asked as the fleet file says now."""
    chat = service.bench.api == "chat" or proved.get("chat", False)
    if proved.get("prompts") == "ids as text" and (chat or service.bench.prompts):
        message = "without its tokenizer this engine takes no text. Remove prompts and api."
        raise SettingError(message, "bench")
    return {**proved, "extra": service.request, "chat": chat}


def bench_plan(service: Service) -> dict[str, Any]:
    """The arguments of probe/loadgen/scenarios.py's Benchmark."""
    bench, workload = service.bench, service.workload
    return {
        "scenario": workload.scenario,
        "sweep": bench.levels(workload.concurrency),
        "repeats": bench.repeats,
        "seconds": bench.seconds,
    }


def loadgen_plan(service: Service) -> dict[str, Any]:
    """The arguments of probe/loadgen/mlperf/benchmark.py's LoadGenBenchmark.of."""
    bench = service.bench
    if service.load["output_tokens"] < 2:
        message = "LoadGen times replies of two tokens or more, and this workload has none."
        raise SettingError(f"{message} Remove it.", "bench", "loadgen")
    sweep = [] if bench.rate else bench.levels(service.workload.concurrency)
    return {"loadgen": bench.loadgen, "sweep": sweep, "seconds": bench.seconds}


def loadgen_load(service: Service) -> dict[str, Any]:
    """At a rate, requests do not wait for each other."""
    rate = service.bench.rate
    return {**service.load, **({"rate": rate, "concurrency": None} if rate else {})}


def replica_price(fleet: Fleet, name: str, host: str) -> float | None:
    """The cost an hour of the hosts behind that host's figures. None unless each has a price."""
    hosts = fleet.ranks_of(name, host) or [host]
    prices = [fleet.groups[fleet.group_of(one)].price_of(one) for one in hosts]
    return None if None in prices else sum(filter(None, prices))
