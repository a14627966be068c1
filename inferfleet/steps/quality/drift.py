"""The gate `drift`: a release should compute what the one before it did, and what its peers do."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import Any

from inferfleet.plan.rollout.drift import (
    distance,
    drift_limit,
    figures_of,
    fingerprint_in,
    is_same_model,
    measure_of,
    outliers,
)
from inferfleet.probe.jobs import tasks
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.records import Fingerprint, Proof, Quality, is_worker
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.context.server import Server

_NEW_MODEL = "the model has changed"
_NEW_SPACE = "Vectors from before do not match its own, so embed your texts again."


def take(jobs: Jobs, proof: Proof, width: int) -> list[Fingerprint] | str:
    """Each replica's fingerprint, or why there is none."""
    dialect = Dialect(**proof["dialect"])
    if dialect.task == "rerank" or dialect.prompts == "ids as text":
        return "the engine gives no logprobs"
    # Every engine has logprobs on the chat route, which also tries the chat template.
    route = "chat" if dialect.chat or "chat" in proof.get("routes", ()) else "completions"
    # TGI's own route is not OpenAI's.
    asked = proof["dialect"] | (
        {"api": "openai", "greedy": {"temperature": 0}} if dialect.api == "tgi" else {}
    )
    return jobs.remote(tasks.fingerprints, "asking")(
        asked, "embeddings" if dialect.task == "embed" else route, width
    )


def noise_of(jobs: Jobs, proof: Proof, under_load: Fingerprint) -> float:
    """Requests that are sent alone meet other batches, and so other kernels."""
    alone = take(jobs, proof, width=1)
    return 0 if isinstance(alone, str) else distance(under_load, alone[0])


def compared(earlier: Proof, taken: list[Fingerprint], max_drift: float | None) -> dict[str, Any]:
    """For a proof to keep: how far the furthest replica is from that release."""
    if not (old := fingerprint_in(earlier.get("quality", {}))):
        return {"skipped": f"release {earlier['release']} has no fingerprint"}
    if old["route"] != taken[0]["route"]:
        return {"skipped": f"release {earlier['release']} was asked on another route"}
    return {
        "against": earlier["release"],
        "measure": measure_of(old["route"]),
        "value": max(distance(old, one) for one in taken),
        "limit": drift_limit(old["route"], earlier["quality"].get("noise", 0), max_drift),
    }


def check_drift(server: Server, is_strict: bool = False) -> None:
    """It fails with `max_drift`, or if it `is_strict`. Otherwise it only warns."""
    quality, max_drift = server.proof["quality"], server.service.quality.max_drift
    with server.plan.timed("drift"), gate("requests"):
        taken = take(server.jobs, server.proof, server.load["concurrency"])
        if drift := _drift_of(server, taken):
            quality["drift"] = drift
        if not isinstance(taken, str):
            quality |= Quality(fingerprint=taken[0], noise=_noise(server, taken[0], drift))
    if "skipped" in drift:
        is_new_space = server.service.task == "embed" and drift["skipped"] == _NEW_MODEL
        say = server.warn if max_drift or is_new_space else server.log
        say(f"drift is skipped, as {drift['skipped']}.{f' {_NEW_SPACE}' * is_new_space}")
    elif drift and drift["value"] > drift["limit"]:
        text = complaint(drift) + f" {_NEW_SPACE}" * (server.service.task == "embed")
        if max_drift or is_strict:
            raise GateFailure("drift", f"{text} If that is meant, raise quality.max_drift.")
        server.warn(f"{text} To stop such a release, set quality.max_drift.")
    elif drift:
        server.log(f"answers like release {drift['against']}: {figures_of(drift)}")


def complaint(drift: Mapping[str, Any]) -> str:
    return f"it answers unlike release {drift['against']}: {figures_of(drift)}."


def _drift_of(server: Server, taken: list[Fingerprint] | str) -> dict[str, Any]:
    """Empty if there is no release to compare with."""
    if not ((before := server.before) and before.proof):
        return {}
    if isinstance(taken, str):
        return {"skipped": taken}
    adapters = {proof["dialect"]["extra"].get("model") for proof in (before.proof, server.proof)}
    if len(adapters) > 1 or not is_same_model(before.manifest, server.deployment.spec.manifest()):
        return {"skipped": _NEW_MODEL}
    return compared(before.proof, taken, server.service.quality.max_drift)


def _noise(server: Server, fingerprint: Fingerprint, drift: Mapping[str, Any]) -> float:
    """A release that computes what the last one did has its noise too, which saves asking again."""
    earlier = server.before.proof if server.before else None
    if earlier and "value" in drift and drift["value"] <= drift_limit(fingerprint["route"], 0):
        return earlier["quality"].get("noise", 0)
    return noise_of(server.jobs, server.proof, fingerprint)


def unlike_peers(
    run: Run, name: str, fingerprints: Mapping[tuple[HostPlan, int], Fingerprint]
) -> Iterator[tuple[HostPlan, str]]:
    """The replicas that answer unlike the others of their release, each by its host and number."""
    kinds: dict[object, dict[tuple[HostPlan, int], Fingerprint]] = {}
    for (plan, replica), one in fingerprints.items():
        kinds.setdefault((plan.result(name).release, one["route"]), {})[plan, replica] = one
    for alike in kinds.values():
        route = next(iter(alike.values()))["route"]
        # Not the greatest, which may be the odd one's own.
        noise = median(
            plan.result(name).proof.get("quality", {}).get("noise", 0) for plan, _ in alike
        )
        limit = drift_limit(route, noise, run.file.fleet.services[name].quality.max_drift)
        for (plan, replica), value in outliers(alike, limit).items():
            figures = figures_of({"measure": measure_of(route), "value": value, "limit": limit})
            yield plan, f"replica {replica} of {name} answers unlike its peers: {figures}."


def warn_of_odd_hosts(run: Run, names: Iterable[str]) -> None:
    """A host that is at fault with both releases shows no drift of its own."""
    for name in names:
        results = (
            (plan, plan.result(name)) for plan in run.plans.values() if name in plan.services
        )
        found = {
            (p, 0): fingerprint_in(r.proof.get("quality", {}))
            for p, r in results
            if not is_worker(r.manifest)
        }
        for plan, text in unlike_peers(run, name, {key: one for key, one in found.items() if one}):
            plan.warn(f"{text} Look at its GPUs, driver and weights.")
