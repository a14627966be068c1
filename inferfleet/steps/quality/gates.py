"""The standard gates, for `roll_out(plan, prove=[...])`."""

from typing import Any

from inferfleet.fleet import Check
from inferfleet.plan.rollout import speed
from inferfleet.plan.workloads.benches import runner_settings
from inferfleet.probe.jobs import tasks
from inferfleet.probe.quality.flaws import Reading, pooled
from inferfleet.probe.quality.scoring import complaint, quoted
from inferfleet.probe.stats.summary import UNSETTLED, throughput
from inferfleet.results.service_result import UNDER_OTHER_TRAFFIC
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.server import Server
from inferfleet.steps.quality import output
from inferfleet.steps.quality.baselines import as_baseline, stored_baseline
from inferfleet.steps.quality.routes import check_routes

_IF_MEANT = {
    "slowdown": "If that is expected, as with a larger model, raise it or set it to null.",
    "latency": "Lower the workload's concurrency, or raise the limit.",
}


def check_answers(server: Server) -> None:
    """Every replica must give language, pass the `checks`, and answer the routes it answered."""
    _ask_all(server)
    for asked in server.proof["answers"]:
        server.log(f"answers {quoted(asked['prompt'])} as it should")


def check_after_load(server: Server) -> None:
    """Ask again what check_answers has asked, as a load can leave an engine broken for good."""
    if server.readings and "answers" in server.proof:
        output.check_under_load(server)
        output.warn_of_flaws(server)
        with server.plan.timed("check answers"):
            _ask_all(server, "after the load, ")


def _ask_all(server: Server, when: str = "") -> None:
    if output.is_judged(server):
        output.check_samples(server, when)
    server.proof["answers"] = []
    with gate("checks"):
        for check in server.service.checks:
            _check(server, check, when)
    check_routes(server, when)


def _check(server: Server, check: Check, when: str) -> None:
    asked = check.asked(server.load["input_tokens"])
    verdicts = server.jobs.remote(tasks.examine, "asking")(server.proof["dialect"], asked)
    shown = [text for text, *_ in verdicts]
    server.proof["answers"].append({**asked, "answers": shown})
    for replica, (_, passes, *why) in enumerate(verdicts):
        if not passes:
            raise server.failure_of(replica, when + complaint(asked, shown[replica], *why))


def warm_up(server: Server) -> None:
    """Send the workload's shapes until latency settles, so that no real request is the first."""
    with gate("requests"):
        send_load = server.jobs.remote(tasks.warm_up, "warming up")
        server.proof["warm_up"] = summary = send_load(server.proof["dialect"], server.load)
        judge_load(server, "warm-up", summary, summary.pop("by_replica"))
    server.log(f"warmed up with {summary['completed']} requests")
    if not summary["settled"]:
        server.warn(f"{UNSETTLED}.")


def benchmark(server: Server) -> None:
    """Measure the workload on the host, and hold it to the limits and the earlier release."""
    service, baseline = server.service, _baseline(server)
    limits = service.workload.limits
    attempts: list[dict[str, Any]] = []
    while True:
        with gate("requests"):
            attempts.append(_measure(server, attempts, baseline))
        found = speed.findings(attempts, limits, baseline, service.rollout.max_slowdown)
        if certain := next((finding for finding in found if finding.is_certain), None):
            raise GateFailure(certain.gate, f"{certain.text} {_IF_MEANT[certain.gate]}")
        if not (found and speed.is_worth_repeating(attempts)):
            break
        server.log(f"measuring again, as gate {found[0].gate} is inconclusive")
    cause = "other traffic" if any(one.get("other_traffic") for one in attempts) else "noise"
    for finding in found:
        _caution(server, f"{finding.text} It passes, because {cause} could explain that.")
    for warning in speed.unmeasured_limits(attempts, limits):
        _caution(server, warning)
    if baseline and (difference := speed.unlike_lengths(attempts[-1], baseline)):
        _caution(server, difference)
    kept = as_baseline(service, attempts)
    if not speed.clean(attempts):
        _caution(server, UNDER_OTHER_TRAFFIC)
    if not kept and server.before and server.before.proof and not server.is_changed:
        kept = server.before.proof.get("baseline")
    server.proof["baseline"] = kept


def _baseline(server: Server) -> speed.Baseline | None:
    """Only another release, or another driver, can be slower than the one before."""
    before, service = server.before, server.service
    if not (before and before.proof and server.is_changed) or service.rollout.max_slowdown is None:
        return None
    baseline = stored_baseline(service, before.proof)
    if not baseline:
        text = f"release {before.release} has no clean measurement of this workload"
        server.warn(f"max_slowdown is not applied: {text}.")
    return baseline


def _measure(
    server: Server, earlier: list[dict[str, Any]], baseline: speed.Baseline | None
) -> dict[str, Any]:
    summary = server.jobs.remote(tasks.benchmark, "measuring")(
        server.proof["dialect"],
        server.load,
        proof=server.proof["key"],
        words=server.proof.get("warm_up", {}).get("prompt_words"),
        **runner_settings(server.service, server.deployment.spec.hardware.kind),
    )
    summary["warnings"] += server.deployment.launches[0].caveats
    if "other_traffic" not in summary:
        summary["warnings"].append("the host's kernel does not show whether there is other traffic")
    if earlier:
        summary["earlier_throughputs"] = list(map(throughput, earlier))
    alike = baseline if baseline and not speed.unlike_lengths(summary, baseline) else None
    if alike:
        summary["baseline"] = {"release": alike.release, "throughput": alike.throughput}
    server.proof["benchmark"] = summary
    judge_load(server, "benchmark", summary, summary.pop("by_replica"))
    change = f" ({throughput(summary) / alike.throughput - 1:+.0%})" if alike else ""
    server.log(f"{throughput(summary):,.1f} tokens/s{change}")
    return summary


def _caution(server: Server, text: str) -> None:
    server.proof["benchmark"]["warnings"].append(text)
    server.warn(text)


def judge_load(
    server: Server, phase: str, summary: dict[str, Any], readings: list[Reading]
) -> None:
    """No request may have failed, and the replies must be language."""
    for replica, reading in enumerate(readings):
        if summary["failed"] and (error := next(iter(reading["errors"]), None)):
            counts = f"{summary['failed']} of {summary['num_prompts']}"
            raise server.failure_of(replica, f"{counts} {phase} requests failed: {error}")
    so_far = zip(server.readings or [pooled([])] * len(readings), readings, strict=True)
    server.readings = list(map(pooled, so_far))
    output.check_under_load(server)
