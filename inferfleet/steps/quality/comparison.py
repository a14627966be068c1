"""Holds a release's answers to those of the release before it."""

from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.rollout.drift import fingerprint_in, is_same_model
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.records import Quality
from inferfleet.steps.context.server import Server
from inferfleet.steps.quality import drift, questions
from inferfleet.steps.resolve.servers import question_set
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.control import ServiceControl


def check_quality(server: Server, is_strict: bool = False) -> None:
    """Only a playbook with check_answers has these gates.

    With `is_strict`, a release must be shown to be no worse: by its questions, or else by no drift.
    """
    before = server.before.proof if server.before else None
    if "answers" not in server.proof:
        return
    if before and not server.is_changed:
        server.proof["quality"] = before.get("quality", Quality())
        return
    server.proof["quality"] = Quality()
    drift.check_drift(server, is_strict and not server.service.quality.questions)
    questions.check_questions(server, is_strict)


def ask_old_release(server: Server, control: ServiceControl, before: Checkpoint) -> None:
    """It still runs. Its proof may be older than the questions, or than fingerprints."""
    if not (proof := before.proof) or Dialect(**proof["dialect"]).task != server.service.task:
        return
    jobs, width, found = control.jobs(before), server.load["concurrency"], Quality()
    is_alike = is_same_model(before.manifest, server.deployment.spec.manifest())
    try:
        with control.plan.timed("baseline"):
            if is_alike and not fingerprint_in(proof.get("quality", {})):
                taken = drift.take(jobs, proof, width)
                if not isinstance(taken, str):
                    found |= Quality(
                        fingerprint=taken[0], noise=drift.noise_of(jobs, proof, taken[0])
                    )
            asked = question_set(server.plan.run, server.service_name)
            if asked and questions.needs_old_answers(server):
                found["questions"], _ = questions.put(jobs, proof["dialect"], asked, width)
    except ConnectionLost:
        raise
    except Failure as failure:
        control.log(f"cannot ask release {before.release}: {failure}")
    if found:
        proof["quality"] = proof.get("quality", Quality()) | found
        control.remote(lifecycle.store_proof)(proof=proof)
