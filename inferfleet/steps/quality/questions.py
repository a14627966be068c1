"""The gate `questions`: a release must get as many right as the release before it."""

from collections.abc import Iterator
from typing import Any

from inferfleet.errors import Failure
from inferfleet.plan.rollout.questions import Pairing, QuestionSet
from inferfleet.probe.jobs import tasks
from inferfleet.probe.records import Proof
from inferfleet.steps.context.gate_failure import gate
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.server import Server
from inferfleet.steps.resolve.servers import question_set

MAX_SHOWN = 10
# A loss that is less likely than this, and yet passes, is worth a warning.
SUSPICIOUS = 0.15


def put(
    jobs: Jobs, dialect: dict[str, Any], questions: QuestionSet, width: int
) -> tuple[dict[str, Any], list[str | None]]:
    """What a proof keeps of the answers, and what is wrong with each."""
    faults = jobs.remote(tasks.put_questions, "asking")(dialect, questions.checks, width)
    outcomes = "".join("0" if fault else "1" for fault in faults)
    return {
        "file": questions.file,
        "digest": questions.digest,
        "max_drop": questions.max_drop,
        "outcomes": outcomes,
    }, faults


def stored_outcomes(proof: Proof | None, questions: QuestionSet) -> str | None:
    stored = (proof or {}).get("quality", {}).get("questions", {})
    return stored["outcomes"] if stored.get("digest") == questions.digest else None


def needs_old_answers(server: Server) -> bool:
    questions = question_set(server.plan.run, server.service_name)
    return bool(
        questions and not (_of_the_canary(server, questions) or _earlier(server, questions))
    )


def check_questions(server: Server, is_strict: bool = False) -> None:
    """Later waves take the canary's word. With `is_strict`, noise excuses no loss."""
    if not (questions := question_set(server.plan.run, server.service_name)):
        return
    quality, limit = server.proof["quality"], server.service.quality.max_drop
    if passed := _of_the_canary(server, questions):
        quality["questions"] = passed
        return
    with server.plan.timed("questions"), gate("questions"):
        dialect, width = server.proof["dialect"], server.load["concurrency"]
        quality["questions"], faults = put(server.jobs, dialect, questions, width)
        outcomes = quality["questions"]["outcomes"]
        if not (earlier := _earlier(server, questions)):
            server.log(f"{outcomes.count('1')} of {len(outcomes)} questions right")
            if server.before and server.before.proof:
                server.warn(
                    f"max_drop is not applied: release {server.before.release} was not asked."
                )
            return
        release, pairing = earlier[0], Pairing(earlier[1], outcomes)
        if pairing.is_worse(limit) or (is_strict and pairing.drop > limit):
            account = "".join(f"\n  {line}" for line in losses(pairing, questions, faults))
            raise Failure(
                f"it gets {pairing} for release {release}. quality.max_drop allows {limit:.1%}."
                + account
            )
    quality["questions"]["against"] = release
    server.log(str(pairing))
    if pairing.drop > limit and pairing.chance < SUSPICIOUS:
        server.warn(f"it gets {pairing}. It passes, as noise could explain that. Add questions.")


def losses(pairing: Pairing, questions: QuestionSet, faults: list[str | None]) -> Iterator[str]:
    for number in pairing.lost[:MAX_SHOWN]:
        yield f"{questions.file}:{questions.lines[number]}: {faults[number]}"
    if (more := len(pairing.lost) - MAX_SHOWN) > 0:
        yield f"and {more} more."


def _proofs(server: Server, now: bool) -> Iterator[Proof]:
    """Of the service's hosts: those that they have `now`, or had before the rollout."""
    for plan in server.plan.run.plans.values():
        seen, result = (
            plan.seen.service(server.name),
            plan.run.service_results.get((plan.host.name, server.name)),
        )
        if now and result and result.state == "serving":
            yield result.proof
        elif not now and (proof := seen.before.proof if seen.before else seen.proof):
            yield proof


def _of_the_canary(server: Server, questions: QuestionSet) -> dict[str, Any] | None:
    """What another host has found, if it has passed with this release and driver."""
    deployment = server.deployment
    own = (deployment.release.id, deployment.spec.hardware.driver)
    for proof in _proofs(server, now=True):
        is_alike = (proof.get("release"), proof.get("driver")) == own
        if is_alike and stored_outcomes(proof, questions):
            found = proof["quality"]["questions"]
            # A new host may have had nothing to compare with.
            if "against" in found or not (server.before and server.before.proof):
                return found
    return None


def _earlier(server: Server, questions: QuestionSet) -> tuple[str, str] | None:
    """The release before, with its outcomes. A new host goes by that of the others."""
    before = server.before.proof if server.before else None
    for proof in (*filter(None, [before]), *_proofs(server, now=False)):
        is_it = (
            proof["release"] == before["release"]
            if before
            else proof["release"] != server.deployment.release.id
        )
        if is_it and (outcomes := stored_outcomes(proof, questions)):
            return proof["release"], outcomes
    return None
