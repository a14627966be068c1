"""The gate `output`: a release must give language, when asked alone and under load."""

from inferfleet.probe.jobs import tasks
from inferfleet.probe.masking import mask
from inferfleet.probe.quality.flaws import Reading, fault_in, pooled, warning_in
from inferfleet.probe.quality.questions import garble_complaint, show_samples
from inferfleet.probe.quality.scoring import known_words, loops, quoted
from inferfleet.probe.records import Proof
from inferfleet.steps.context.gate_failure import gate
from inferfleet.steps.context.server import Server
from inferfleet.steps.quality.baselines import as_under_load, stored_under_load

_IF_MEANT = "If that is how this model is meant to be, set rollout.allow_garbled: true."
# Replies can be compared only where these fields of the dialects agree.
_HOW_ASKED = ("api", "chat", "fixed_length", "prompts")


def is_judged(server: Server) -> bool:
    """Without a tokenizer, an engine has no text to judge."""
    has_text = server.proof["dialect"]["prompts"] != "ids as text"
    return has_text and not server.service.rollout.allow_garbled


def check_samples(server: Server, when: str = "") -> None:
    dialect, secrets = server.proof["dialect"], server.deployment.secrets.values()
    with gate("output"):
        by_replica = server.jobs.remote(tasks.sample, "asking")(dialect, server.load)
        is_text = server.service.task == "generate"
        shown = [mask(reply, secrets) for reply in by_replica[0]]
        server.proof["samples"] = shown if is_text else []
        for replica, replies in enumerate(by_replica):
            if fault := garble_complaint(replies, dialect["api"]) or _decline(server, replies):
                raise server.failure_of(replica, f"{when}{mask(fault, secrets)} {_IF_MEANT}")
    if is_text and any(map(loops, by_replica)):
        server.plan.run.warn([f"{server.name}: its output repeats itself. Add checks, to be sure."])


def check_under_load(server: Server) -> None:
    """Judge all that each replica has said under load so far."""
    # Only a playbook with check_answers has this gate.
    if "samples" not in server.proof:
        return
    earlier = _earlier_reading(server)
    with gate("output"):
        for replica, reading in enumerate(server.readings):
            if fault := fault_in(reading, earlier):
                raise server.failure_of(replica, f"{fault} {_IF_MEANT}")
    server.proof["under_load"] = as_under_load(server.service, server.readings)


def warn_of_flaws(server: Server) -> None:
    if "under_load" in server.proof and (
        warning := warning_in(pooled(server.readings), _earlier_reading(server))
    ):
        server.warn(f"{warning} A sound model may do that on random words, so it passes.")


def _earlier_reading(server: Server) -> Reading | None:
    if not (proof := _proof_of_same_model(server)):
        return None
    before, now = proof["dialect"], server.proof["dialect"]
    is_asked_alike = all(before.get(key) == now[key] for key in _HOW_ASKED)
    return stored_under_load(server.service, proof) if is_asked_alike else None


def _proof_of_same_model(server: Server) -> Proof | None:
    before = server.before
    if not (before and before.proof):
        return None
    # An adapter is another model on the same weights.
    adapters = {proof["dialect"]["extra"].get("model") for proof in (before.proof, server.proof)}
    is_same = before.manifest["model"]["id"] == server.deployment.spec.model.id
    return before.proof if is_same and len(adapters) == 1 else None


def _decline(server: Server, replies: list[str]) -> str | None:
    """Broken weights or kernels can give real words in no order, which only a comparison shows."""
    before = server.before
    earlier = before.proof.get("samples") if before and before.proof else None
    if not (before and earlier) or server.service.task != "generate":
        return None
    if loops(replies) and not loops(earlier):
        fault = f"its output repeats itself, unlike that of {before.release}"
        return f"{fault}: {show_samples(replies)}."
    is_alike = _proof_of_same_model(server) and not server.proof["dialect"]["chat"]
    if is_alike and (knew := known_words(earlier)) and not known_words(replies):
        said = f"release {before.release} of this model came to {quoted(knew[0])}"
        return f"its output has lost its sense: {show_samples(replies)}, where {said}."
    return None
