"""The steps that prove a release, for `roll_out(plan, prove=[...])`."""

import json
from typing import Any

from inferfleet.errors import Failure
from inferfleet.probe.logs import mask
from inferfleet.steps.server import Server


def check_answers(server: Server) -> None:
    """Every replica must answer each of the service's `checks` with the expected text."""
    for check in server.service.checks:
        answers = server.ask(check.prompt, check.max_tokens, check.chat)
        shown = [mask(answer, server.deployment.secrets.values()) for answer in answers]
        server.proof.setdefault("answers", []).append({**check.model_dump(), "answers": shown})
        for answer, masked in zip(answers, shown, strict=True):
            if check.contains not in answer:
                raise Failure(
                    f"the answer to {_quoted(check.prompt)} should contain "
                    f"{_quoted(check.contains)}, but is {_quoted(masked)}."
                )
        server.log(f"answers {_quoted(check.prompt)} as it should")


def warm_up(server: Server) -> None:
    """Send requests of the workload's shape, so that nobody's real request is the first."""
    summary = server.probe("warm_up", "warming up", **_load(server))
    server.proof["warm_up"] = summary
    _refuse_failures("warm-up", summary)
    server.log(f"warmed up with {summary['completed']} requests")


def benchmark(server: Server) -> None:
    """Measure the workload on the host itself, where no network is in the way."""
    summary = server.probe("benchmark", "measuring", proof=server.proof["key"], **_load(server))
    server.proof["benchmark"] = summary
    _refuse_failures("benchmark", summary)
    server.log(f"{summary['output_throughput']:,.1f} tokens/s")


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
