"""What a host's earlier release did under load, which the next one is held to."""

import statistics
from collections.abc import Sequence
from typing import Any

from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.fleet import Service
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.ids import content_id
from inferfleet.plan.rollout.speed import Baseline, Summary, clean, reply_tokens
from inferfleet.probe.jobs import tasks
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.quality.flaws import Reading, pooled
from inferfleet.probe.records import Proof
from inferfleet.probe.stats.summary import throughput
from inferfleet.steps.quality.routes import answered, routes_to_try
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl


def as_baseline(service: Service, attempts: Sequence[Summary]) -> dict[str, Any] | None:
    """For a proof to keep. Nothing that was measured under other traffic counts."""
    if not (rates := list(filter(None, map(throughput, clean(attempts))))):
        return None
    lengths = list(filter(None, map(reply_tokens, clean(attempts))))
    return {
        "workload": _workload_id(service),
        "throughput": statistics.median(rates),
        "reply_tokens": statistics.median(lengths) if lengths else None,
    }


def stored_baseline(service: Service, proof: Proof | None) -> Baseline | None:
    stored = proof.get("baseline") if proof else None
    if not (proof and stored and stored["workload"] == _workload_id(service)):
        return None
    # A baseline that has no length of its own was as a rule the proof's benchmark.
    is_same_load = "benchmark" in proof and proof["workload"] == service.load
    length = reply_tokens(proof["benchmark"]) if is_same_load else service.load["output_tokens"]
    return Baseline(proof["release"], stored["throughput"], stored.get("reply_tokens", length))


def as_under_load(service: Service, readings: Sequence[Reading]) -> dict[str, Any]:
    """For a proof to keep: the counts, and nothing of what was said."""
    asked = {"workload": service.load, "request": service.request}
    return {**pooled(readings), "examples": {}, **asked}


def stored_under_load(service: Service, proof: Proof) -> Reading | None:
    stored: Any = proof.get("under_load", {})
    is_alike = (stored.get("workload"), stored.get("request")) == (service.load, service.request)
    return pooled([stored]) if is_alike else None


def is_comparable(service: Service, before: Checkpoint) -> bool:
    """Whether the earlier release could be given the same workload at all."""
    task = Dialect(**before.proof["dialect"]).task if before.proof else "generate"
    has_as_many = len(before.manifest.get("ports", [])) == service.replicas
    return has_as_many and task == service.task


def measure_baseline(control: ServiceControl, before: Checkpoint, for_speed: bool = True) -> None:
    """Measure the checkpoint's release, which runs, on the fleet file's workload.

    Unless it is `for_speed`, the replies to a warm-up are enough.
    """
    replicas, proof = len(before.manifest.get("ports", [])), before.proof
    service = control.plan.services[control.name].on_cards(replicas)
    if not proof:
        return
    dialect = {**proof["dialect"], "extra": service.request}
    jobs = control.jobs(before)
    try:
        with control.plan.timed("baseline"):
            warm_up = jobs.remote(tasks.warm_up, "warming up the old release")
            loads = [warm_up(dialect, service.load)]
            if for_speed:
                measure = jobs.remote(tasks.benchmark, "measuring the old release")
                loads.append(measure(dialect, service.load, None, loads[0]["prompt_words"]))
    except ConnectionLost:
        raise
    except Failure as failure:
        control.log(f"cannot measure release {before.release}: {failure}")
        return
    if loads[-1]["failed"]:
        return
    readings = [reading for summary in loads for reading in summary["by_replica"]]
    proof["under_load"] = as_under_load(service, readings)
    if baseline := as_baseline(service, loads[1:]):
        proof["baseline"] = baseline
        control.log(f"release {before.release} does {baseline['throughput']:,.1f} tokens/s now")
    control.remote(lifecycle.store_proof)(proof=proof)


def find_routes(control: ServiceControl, before: Checkpoint) -> None:
    """Ask the checkpoint's release, which runs, unless its proof says which routes it answers."""
    if not (proof := before.proof) or "routes" in proof:
        return
    routes = routes_to_try(before.manifest["engine"], proof["dialect"])
    try_routes = control.jobs(before).remote(tasks.try_routes, "asking the old release")
    try:
        errors = try_routes(proof["dialect"], routes, required=[])
    except ConnectionLost:
        raise
    except Failure as failure:
        control.log(f"cannot ask release {before.release}: {failure}")
        return
    proof["routes"] = answered(errors)
    control.remote(lifecycle.store_proof)(proof=proof)


def _workload_id(service: Service) -> str:
    return content_id([service.load, service.request, service.replicas])
