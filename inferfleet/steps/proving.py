"""The steps that prove a release, for `roll_out(plan, prove=[...])`."""

import json
import math
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet import Check
from inferfleet.probe.logs import mask
from inferfleet.results.table import tokens_per_second
from inferfleet.steps.server import Server


def check_answers(server: Server) -> None:
    """Every replica must answer each of the service's `checks` with the expected text."""
    for check in server.service.checks:
        if check.near and check.far:
            _check_embeddings(server, check, check.near, check.far)
        elif check.contains:
            _check_text(server, check, check.contains)
        server.log(f"answers {_quoted(check.prompt)} as it should")


def _check_text(server: Server, check: Check, wanted: str) -> None:
    answers = server.ask(check.prompt, check.max_tokens, check.chat)
    shown = [mask(answer, server.deployment.secrets.values()) for answer in answers]
    _note(server, check, shown)
    for answer, masked in zip(answers, shown, strict=True):
        if wanted not in answer:
            raise Failure(
                f"the answer to {_quoted(check.prompt)} should contain {_quoted(wanted)}, "
                f"but is {_quoted(masked)}."
            )


def _check_embeddings(server: Server, check: Check, near: str, far: str) -> None:
    replicas = zip(*map(server.embed, (check.prompt, near, far)), strict=True)
    cosines = [(_cosine(own, close), _cosine(own, distant)) for own, close, distant in replicas]
    shown = [f"cosine {a:.3f} to {_quoted(near)}, {b:.3f} to {_quoted(far)}" for a, b in cosines]
    _note(server, check, shown)
    for (to_near, to_far), text in zip(cosines, shown, strict=True):
        if to_near <= to_far:
            raise Failure(f"{_quoted(check.prompt)} should be nearer to the first, but has {text}.")


def _cosine(one: list[float], other: list[float]) -> float:
    product = sum(a * b for a, b in zip(one, other, strict=True))
    return product / (math.hypot(*one) * math.hypot(*other))


def _note(server: Server, check: Check, answers: list[str]) -> None:
    asked = check.model_dump(exclude_none=True)
    server.proof.setdefault("answers", []).append({**asked, "answers": answers})


def warm_up(server: Server) -> None:
    """Send requests of the workload's shape, so that nobody's real request is the first."""
    summary = server.probe("warm_up", "warming up", **_load(server))
    server.proof["warm_up"] = summary
    _refuse_failures("warm-up", summary)
    server.log(f"warmed up with {summary['completed']} requests")


def benchmark(server: Server) -> None:
    """Measure the workload on the host itself, where no network is in the way."""
    request = {"proof": server.proof["key"], "speculation": _speculation(server), **_load(server)}
    summary = server.probe("benchmark", "measuring", **request)
    summary["warnings"] += server.deployment.launches[0].caveats
    if "spec_decode_acceptance_rate" in summary:
        summary["warnings"].append("random prompts misstate the acceptance rate of real text")
    server.proof["benchmark"] = summary
    _refuse_failures("benchmark", summary)
    server.log(f"{tokens_per_second(summary):,.1f} tokens/s")


def _speculation(server: Server) -> dict[str, Any] | None:
    counters = server.deployment.blueprint.engine.speculation_counters
    ports = [launch.internal_ports.get("--metrics-port") for launch in server.deployment.launches]
    return {"counters": counters, "ports": ports} if counters else None


def _load(server: Server) -> dict[str, Any]:
    return {"dialect": server.proof["dialect"], "load": server.load}


def _refuse_failures(phase: str, summary: dict[str, Any]) -> None:
    if summary["failed"]:
        commonest = next(iter(summary["error_counts"]))
        raise Failure(
            f"{summary['failed']} of {summary['num_prompts']} {phase} requests failed: {commonest}"
        )


def _quoted(text: str) -> str:
    return json.dumps(text if len(text) <= 200 else text[:200] + "...", ensure_ascii=False)
