"""One service on one host, as the rollout and the gates see it."""

import json
from dataclasses import dataclass, field

from inferfleet.errors import Failure
from inferfleet.fleet import Service
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.release.deployments import Deployment
from inferfleet.probe.jobs import tasks
from inferfleet.probe.quality.flaws import Reading
from inferfleet.probe.records import Proof
from inferfleet.results.service_result import ServiceResult
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.run import HostPlan


@dataclass(eq=False)
class Server:
    plan: HostPlan
    deployment: Deployment = field(repr=False)
    # What the gates have found. It is stored on the host once all of them have passed.
    proof: Proof = field(default_factory=Proof, repr=False)
    # Each replica's restart count at the survey or the switch. One more, and the proof fails.
    restarts: list[int] = field(init=False, repr=False)
    # Its host's driver has changed since its release was planned, and perhaps written.
    is_replanned: bool = False
    # How it was before the rollout, and whether that was another release or another driver.
    before: Checkpoint | None = field(default=None, repr=False)
    is_changed: bool = False
    # What each replica has said under the loads so far.
    readings: list[Reading] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.restarts = self.deployment.seen.restarts

    def become(self, other: "Server") -> None:
        self.deployment, self.restarts, self.is_replanned = other.deployment, other.restarts, True

    @property
    def name(self) -> str:
        return self.deployment.spec.name

    @property
    def service_name(self) -> str:
        """Its service's name in the fleet file, which for a batch or a trial is not its own."""
        return self.name if self.name in self.plan.services else self.name.rpartition(".")[0]

    @property
    def service(self) -> Service:
        return self.deployment.spec.service

    @property
    def result(self) -> ServiceResult:
        return self.plan.result(self.name)

    @property
    def load(self) -> dict[str, int]:
        return self.service.load

    def ask(
        self, prompt: str, max_tokens: int = 64, chat: bool = False, model: str | None = None
    ) -> list[str]:
        """Each replica's greedy answer, asked on the host. `model` may name an adapter."""
        ask = self.jobs.remote(tasks.ask, "asking")
        return ask(self.proof["dialect"], prompt, max_tokens, chat, model)

    def embed(self, text: str) -> list[list[float]]:
        """Each replica's embedding, for a service with that task."""
        return [json.loads(vector) for vector in self.ask(text)]

    @property
    def jobs(self) -> Jobs:
        timeout, engine = self.service.rollout.ready_timeout, self.deployment.spec.engine
        return Jobs(self.plan, self.name, self.restarts, timeout, engine.failures)

    def failure_of(self, replica: int, fault: str) -> Failure:
        """One that names the replica, and shows its log."""
        return Failure(self.jobs.remote(tasks.account_for, "reading the log")(replica, fault))

    def warn(self, text: str) -> None:
        self.plan.warn(f"{self.name}: {text}")

    def log(self, text: str) -> None:
        self.plan.host.log(f"{self.name}: {text}")
