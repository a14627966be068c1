"""The step of `eval`: asks what is serving, and holds it to its own verification and its peers."""

from dataclasses import dataclass, field
from functools import partial
from typing import cast

from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure, counted
from inferfleet.plan.rollout.questions import Pairing
from inferfleet.probe.jobs import tasks
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.quality.scoring import complaint
from inferfleet.probe.records import Fingerprint, Proof, Quality, is_worker
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.operations import announce, together
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.quality import drift, questions
from inferfleet.steps.resolve.servers import question_set
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.service.evidence import fetch_evidence
from inferfleet.steps.workloads import lm_eval


def evaluate(plan: HostPlan) -> OperationMeta:
    """Run each service's checks, questions, drift and lm-eval tasks, and fetch the results."""
    run = plan.run
    run.pursue("evaluate")
    run.call_once(_read_inputs, run)
    announce(plan, [f"put questions to {name}" for name in _heads(plan)])
    return together(plan, "Evaluate", partial(_evaluate_fleet, run))


@dataclass(eq=False)
class _Evaluation:
    """Of one service on one host."""

    plan: HostPlan
    name: str
    # What it was verified with.
    verified: Proof
    quality: Quality = field(default_factory=Quality)
    fingerprints: list[Fingerprint] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        seen = self.plan.seen.service(self.name)
        self.service = self.plan.services[self.name]
        timeout = self.service.rollout.ready_timeout
        self.jobs = Jobs(self.plan, self.name, seen.restarts, timeout, {})
        self.dialect = self.verified["dialect"] | {"extra": self.service.request}
        self.proof = cast(Proof, {**self.verified, "answers": [], "quality": self.quality})

    def ask(self) -> None:
        self._checks()
        self._drift()
        self._questions()

    def _checks(self) -> None:
        for check in self.service.checks:
            asked = check.asked(self.service.load["input_tokens"])
            try:
                verdicts = self.jobs.remote(tasks.examine, "asking")(self.dialect, asked)
            except ConnectionLost:
                raise
            except Failure as failure:
                self.faults.append(str(failure))
                continue
            self.proof["answers"].append(asked | {"answers": [shown for shown, *_ in verdicts]})
            wrong = (
                complaint(asked, shown, *why) for shown, passes, *why in verdicts if not passes
            )
            self.faults += dict.fromkeys(wrong)

    def _drift(self) -> None:
        taken = drift.take(self.jobs, self.verified, self.service.load["concurrency"])
        if isinstance(taken, str):
            self.quality["drift"] = {"skipped": taken}
            return
        found = drift.compared(self.verified, taken, self.service.quality.max_drift)
        noise = self.verified.get("quality", {}).get("noise")
        noise = drift.noise_of(self.jobs, self.verified, taken[0]) if noise is None else noise
        self.quality |= Quality(fingerprint=taken[0], noise=noise, drift=found)
        self.fingerprints = taken
        if "value" in found and found["value"] > found["limit"]:
            self.complain_of_drift(f"since it was verified, {drift.complaint(found)}")

    def complain_of_drift(self, text: str) -> None:
        if self.service.quality.max_drift:
            self.faults.append(text)
        else:
            self.plan.warn(f"{self.name}: {text}")

    def _questions(self) -> None:
        if not (asked := question_set(self.plan.run, self.name)):
            return
        width = self.service.load["concurrency"]
        self.quality["questions"], faults = questions.put(self.jobs, self.dialect, asked, width)
        if earlier := questions.stored_outcomes(self.verified, asked):
            pairing = Pairing(earlier, self.quality["questions"]["outcomes"])
            if pairing.is_worse(self.service.quality.max_drop):
                lines = questions.losses(pairing, asked, faults)
                self.faults.append(
                    "\n  ".join([f"it gets {pairing} when it was verified.", *lines])
                )


def _heads(plan: HostPlan) -> list[str]:
    return [name for name in plan.services if not is_worker(plan.seen.service(name).manifest)]


def _read_inputs(run: Run) -> None:
    if not (names := dict.fromkeys(name for plan in run.plans.values() for name in plan.services)):
        raise PreflightError("" if run.failures else "The fleet file gives these hosts no service.")
    try:
        for name in names:
            question_set(run, name)
            if lm_eval.tasks_of(run, name):
                lm_eval.program()
    except Failure as failure:
        raise PreflightError(str(failure)) from None


def _evaluate_fleet(run: Run) -> None:
    run.worth_recording = True
    done = [one for own in run.each(_evaluate_host, run.plans.values()) for one in own]
    for name in dict.fromkeys(one.name for one in done):
        own = {one.plan: one for one in done if one.name == name}
        taken = {(p, n): mark for p in own for n, mark in enumerate(own[p].fingerprints)}
        for plan, text in drift.unlike_peers(run, name, taken):
            own[plan].complain_of_drift(text)
        # Hosts of one release would only repeat each other.
        for one in {one.verified["release"]: one for one in reversed(own.values())}.values():
            if lm_eval.tasks_of(run, name):
                try:
                    one.quality["tasks"] = lm_eval.run_tasks(one.plan, name, one.verified)
                except Failure as failure:
                    one.faults.append(str(failure))
    run.each(_conclude, done)


def _evaluate_host(plan: HostPlan) -> list[_Evaluation]:
    done = []
    for name in _heads(plan):
        seen = plan.seen.service(name)
        with plan.or_fail(f"{name}: "):
            if not ((proof := seen.proof or seen.passed) and seen.answers):
                raise Failure(f"it is {seen.state}, so there is nothing to ask. Run serve first.")
            if Dialect(**proof["dialect"]).task != plan.services[name].task:
                raise Failure("what runs here is for another task. Run serve first.")
            plan.agent.lock()
            evaluation = _Evaluation(plan, name, proof)
            evaluation.ask()
            plan.result(name).proof = evaluation.proof
            done.append(evaluation)
    return done


def _conclude(one: _Evaluation) -> None:
    plan, checks = one.plan, len(one.service.checks)
    one.quality["failed"] = bool(one.faults)
    with plan.or_fail(f"{one.name}: "):
        fetch_evidence(plan, one.name)
        if one.faults:
            raise Failure("\n".join(one.faults))
        if checks:
            plan.host.log(f"{one.name}: passes {counted(checks, 'check')}")
