"""One service on one host, as the rollout and the gates see it."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet import Service
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.release.deployments import Deployment
from inferfleet.probe.jobs import own_gates, tasks
from inferfleet.probe.quality.flaws import Reading
from inferfleet.probe.records import Proof
from inferfleet.probe.service.endpoint import authority, own_address
from inferfleet.results.service_result import ServiceResult
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.run import HostPlan


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def json(self) -> Any:
        try:
            return json.loads(self.content)
        except ValueError:
            raise Failure(f"HTTP {self.status} came without JSON: {self.text[:200]!r}") from None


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
    def host(self) -> str:
        return self.plan.host.name

    @property
    def urls(self) -> list[str]:
        """Each replica's, as a command on the host reaches it."""
        scheme, address = "https" if self.deployment.launches[0].tls else "http", self.service.bind
        return [f"{scheme}://{authority(own_address(address), p)}" for p in self.service.ports]

    @property
    def model(self) -> str:
        """The id that requests must name."""
        return str(self.proof["dialect"]["model"])

    @property
    def service_name(self) -> str:
        """Its service's name in the fleet file, which for a batch or a trial is not its own."""
        return self.name if self.name in self.plan.listed else self.name.rpartition(".")[0]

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

    def request(
        self,
        route: str,
        body: Any = None,
        method: str | None = None,
        headers: Mapping[str, str | None] | None = None,
        timeout: float = 600,
    ) -> list[Reply]:
        """Each replica's reply, with any status. A `body` that is not bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body, headers = (
                json.dumps(body).encode(),
                {"Content-Type": "application/json", **(headers or {})},
            )
        send = self.jobs.remote(own_gates.send_request, "asking")
        method, encoded = method or ("GET" if body is None else "POST"), b64encode(body or b"")
        replies = send(method, route, encoded.decode(), {**(headers or {})}, timeout)
        return [Reply(r["status"], r["headers"], b64decode(r["content"])) for r in replies]

    def run(self, command: str | Sequence[str], timeout: float = 600) -> str:
        """The output of a command on the host. Text goes to `sh`. Fails unless it exits with 0."""
        argv = ["sh", "-c", command] if isinstance(command, str) else list(command)
        return self.jobs.remote(own_gates.run_command, "running a command")(argv, timeout)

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
