"""One service's place on one host, and what any rollout does to it, whatever the release."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gevent

from inferfleet.accelerators import ACCELERATORS
from inferfleet.accelerators.base import listed
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Accelerator, Rollout
from inferfleet.plan.host.survey import Checkpoint, ObservedReplica, ObservedService
from inferfleet.probe.layout import OPEN
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import find_results
from inferfleet.steps.console import progress
from inferfleet.steps.context.gate_failure import gate
from inferfleet.steps.context.jobs import run_job
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.gateway.discovery import gateways
from inferfleet.steps.service.api_keys import key_warning

# An engine's workers take a while to give back its cards, and a server of the user's its port.
FREE_SECONDS = 120


def control_of(plan: HostPlan, name: str) -> "ServiceControl":
    return plan.run.once(("slot", plan.host.name, name), lambda: ServiceControl(plan, name))


def unfinished(plan: HostPlan) -> list["ServiceControl"]:
    """This fleet's services on the host that a rollout has begun on, and not finished."""
    controls = (
        control_of(plan, name) for name in dict.fromkeys([*plan.owned.services, *plan.services])
    )
    return [control for control in controls if control.checkpoint]


@dataclass(eq=False)
class ServiceControl:
    plan: HostPlan
    name: str
    # Its open checkpoint, whether this run has taken it or one that was cut short.
    checkpoint: Checkpoint | None = field(init=False)
    # Each replica's restart count when it was last known to be well; None when it is not to run.
    restarts: list[int] | None = None
    # What a command of the user's has said against itself.
    complaint: str = ""
    # When it stopped taking requests, on the run's clock.
    _out_since: float | None = None

    def __post_init__(self) -> None:
        self.checkpoint = self.seen.before

    @property
    def seen(self) -> ObservedService:
        return self.plan.seen.service(self.name)

    @property
    def result(self) -> ServiceResult:
        return self.plan.result(self.name)

    @property
    def settings(self) -> Rollout:
        """The defaults, for a service that has left the fleet file."""
        service = self.plan.services.get(self.name)
        return service.rollout if service else Rollout()

    @property
    def gateway(self) -> GatewayController | None:
        return gateways(self.plan.run).get(self.name) if self.name in self.plan.services else None

    def call(self, request: str, **arguments: Any) -> Any:
        return self.plan.agent.call(request, name=self.name, **arguments)

    def look(self) -> ObservedService:
        return survey_services(self.plan).service(self.name)

    def log(self, text: str) -> None:
        self.plan.host.log(f"{self.name}: {text}")

    def note(self, event: str, detail: str | None = None) -> None:
        """Add to the host's history."""
        self.call("note", event=event, release=self.result.release, detail=detail)

    def open(self, kind: str, rollout: str, driver: str | None) -> None:
        facts = {
            "kind": kind,
            "rollout": rollout,
            "driver": driver,
            "running": not self.seen.stopped,
        }
        self.checkpoint = Checkpoint.model_validate(self.call("open_checkpoint", **facts))

    def close(self, keep: bool = False, ended: tuple[str, str] | None = None) -> None:
        self.call("close_checkpoint", keep=keep, ended=ended)
        self.checkpoint = None

    def drain(self) -> None:
        timeout, service = self.settings.drain_timeout, self.plan.services.get(self.name)
        # Before a takeover, the user's own server may have the ports.
        ports = self.seen.manifest.get("ports") or list(service.ports if service else ())
        if self.gateway:
            self._go_out()
        with self.plan.timed("drain"), gate("gateway"):
            left = self.gateway.drain(self.plan.host.name, timeout) if self.gateway else 0
            if not left:
                with progress(f"[{self.plan.host.name}] {self.name}: draining") as report:
                    left = self.call("await_requests", report=report, ports=ports, timeout=timeout)
        if left:
            text = f"{left} requests outlasted rollout.drain_timeout, {timeout:g} s, and are cut."
            self.plan.run.warn([f"{self.plan.host.print_prefix}{self.name}: {text}"])

    def halt(self, for_good: bool = False) -> None:
        """Unless it is `for_good`, a reboot starts it again."""
        self.restarts = None
        self._go_out()
        with progress(f"[{self.plan.host.name}] {self.name}: stopping, by force after 120 s"):
            self.call("stop" if for_good else "halt")
        self.result.state = "stopped" if for_good else "switching"

    def await_room(self, manifest: Mapping[str, Any]) -> None:
        """See that the cards and the ports of the release that is to start are free."""
        cards = {card for replica in manifest.get("cards", []) for card in replica}
        deadline = time.monotonic() + min(FREE_SECONDS, self.settings.ready_timeout)
        with gate("cards"), progress(f"[{self.plan.host.name}] {self.name}: freeing") as report:
            while busy := sorted(cards & self._busy_cards()) if cards else []:
                if time.monotonic() > deadline:
                    advice = self.complaint or "See what holds it, with the vendor's tool."
                    raise Failure(f"card {listed(busy)} stays in use after the stop. {advice}")
                report(f"card {listed(busy)} is still in use")
                gevent.sleep(1)
        patience = max(0, deadline - time.monotonic())
        with gate("ports"):
            if problem := self.plan.agent.call("await_ports", manifest=manifest, seconds=patience):
                raise Failure(f"{problem} after the stop. {self.complaint or 'Free it.'}")

    def started(self, release: str | None, manifest: dict[str, Any]) -> None:
        self.restarts = [0] * len(manifest["ports"])
        result = self.result
        result.state, result.release, result.manifest = "starting", release, manifest

    def go_back(self, which: str = OPEN) -> None:
        if self.call("go_back", which=which, old_secrets=which == OPEN):
            text = "is open to anyone again: the rollout that was to add its api_key is undone."
            self.plan.run.warn([f"{self.plan.host.print_prefix}{self.name} {text}"])

    def start_from(self, checkpoint: Checkpoint, which: str = OPEN) -> None:
        """Start a checkpoint's release, and see that it does again what it was proved to do."""
        with self.plan.timed("switch"), gate("start"):
            self.go_back(which)
            self.call("start_again")
        self.started(checkpoint.release, checkpoint.manifest)
        self.result.proof, self.result.previous = {}, self.look().previous
        if not (proof := checkpoint.proof):
            self.result.state = "unproven"
            return
        with self.plan.timed("verify"), gate("verification"):
            self.probe("verify", "verifying", checkpoint, proof=proof)
        self.call("set_proof", release=checkpoint.release, proof=proof)
        self.result.state, self.result.proof = "serving", proof
        if not (self.result.tried or self.result.gate):
            self.result.results = find_results(self.result)

    def check_key(self, runs: Checkpoint) -> None:
        """See that a release which has been started again still turns away strangers."""
        if runs.proof:
            with gate("api_key"):
                are_open = self.probe(
                    "try_without_key", "asking", runs, dialect=runs.proof["dialect"]
                )
            if warning := key_warning(runs.manifest, are_open):
                self.plan.run.warn([f"{self.plan.host.print_prefix}{self.name}: {warning}"])

    def probe(self, task: str, doing: str, runs: Checkpoint, /, **arguments: Any) -> Any:
        """Run a task on a checkpoint's release, which may be slower to start than the file's."""
        timeout = max(self.settings.ready_timeout, (runs.proof or {}).get("ready_timeout", 3600))
        engine = ENGINES.get(runs.manifest.get("engine", ""))
        watch = {"restarts": self.restarts, "failures": engine.failures if engine else {}}
        job = {"task": task, "arguments": arguments, "timeout": timeout, **watch}
        return run_job(self.plan, self.name, doing, **job)

    def enable(self) -> None:
        if self.gateway:
            with self.plan.timed("admit"), gate("gateway"):
                self.gateway.enable(self.plan.host.name, self.look())
        self.note_outage("until_proved")

    def note_outage(self, until: str) -> None:
        if self._out_since is not None:
            seconds = self.plan.run.clock.now - self._out_since
            self.result.out_of_service[until] = round(seconds, 3)

    def _go_out(self) -> None:
        if self._out_since is None and self.seen.answers:
            self._out_since = self.plan.run.clock.now

    def watch(self) -> None:
        """From now on, an engine that exits counts against the rollout."""
        replicas = self._replicas()
        is_up = replicas and all(replica.running for replica in replicas)
        self.restarts = [replica.restarts for replica in replicas] if is_up else None

    @property
    def has_exited(self) -> bool:
        """A reboot alone does not count: it leaves no exit, and sets the counts back."""
        return self.restarts is not None and any(
            now.restarts > before or (not now.running and now.last_exit)
            for now, before in zip(self._replicas(), self.restarts, strict=False)
        )

    def _replicas(self) -> list[ObservedReplica]:
        return [ObservedReplica(answers=False, **state) for state in self.call("replica_states")]

    def _busy_cards(self) -> set[int]:
        kind = self.plan.run.file.fleet.groups[self.plan.group].accelerator.kind
        if not ACCELERATORS[kind].has_cards:
            return set()
        listing = self.plan.agent.call("list_cards", query=ACCELERATORS[kind].query)
        try:
            return {*ACCELERATORS[kind].hardware(Accelerator(kind=kind), {"cards": listing}).busy}
        except SettingError as error:
            raise Failure(str(error)) from None
