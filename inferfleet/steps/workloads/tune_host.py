"""A host that `tune` has leased. It runs one candidate at a time, and then resumes serving."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from inferfleet.agent.process.pauses import verification
from inferfleet.agent.service import lifecycle, tune_lease
from inferfleet.errors import SettingError
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.workloads.tuning import Candidate, trial_of
from inferfleet.probe.jobs import live_status
from inferfleet.probe.layout import TUNE_SUFFIX
from inferfleet.probe.stats.summary import holds
from inferfleet.results.analysis.figures import sustained_rate
from inferfleet.results.analysis.tuning import Trial
from inferfleet.results.storage.folder import RESULTS
from inferfleet.results.storage.receiver import Receiver
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.jobs import follow_job, job_id
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.server import Server
from inferfleet.steps.deploy.start import await_ready, start_request
from inferfleet.steps.install.staging import find_wrapper, try_runtime, write_release
from inferfleet.steps.quality.comparison import check_quality
from inferfleet.steps.quality.gates import check_after_load, check_answers, judge_load
from inferfleet.steps.resolve.servers import server_of
from inferfleet.steps.service.control import ServiceControl, control_of
from inferfleet.steps.service.evidence import fetch
from inferfleet.steps.workloads.bench import Measuring, user_samples


@dataclass(eq=False)
class TuneLease:
    plan: HostPlan
    # The service as the fleet file has it, on this host.
    current: ReleaseSpec
    is_open: bool = False
    # What the current settings have said, against which a candidate's output is held.
    _reference: Checkpoint | None = None
    _trials: int = field(default=0, init=False)

    @property
    def name(self) -> str:
        return self.current.name

    @property
    def pauses(self) -> bool:
        return not self.plan.seen.service(self.name).stopped

    @property
    def control(self) -> ServiceControl:
        return ServiceControl(self.plan, self.name + TUNE_SUFFIX)

    def server(self, candidate: Candidate) -> Server:
        """Raises SettingError if it does not fit."""
        spec = trial_of(self.current, candidate, self.plan.listed, self.plan.seen)
        return server_of(self.plan, self.name, spec)

    def open(self) -> None:
        self.plan.agent.lock()
        self.plan.agent.persevere()
        self.control.remote(tune_lease.borrow)()
        self.is_open = True
        server = self.server(Candidate())
        if server.deployment.has_new_runtime or server.service.wrapper:
            write_release(server)
        if server.deployment.has_new_runtime:
            try_runtime(server)
        if server.service.wrapper:
            find_wrapper(server)
        if self.pauses:
            self.plan.host.log(f"pausing {self.name}")
            paused = control_of(self.plan, self.name)
            if paused.gateway:
                self.plan.run.call_once(paused.gateway.claim, key=paused.gateway)
            paused.drain()
            self.control.remote(tune_lease.pause_for)(service=self.name)

    def run(self, candidate: Candidate, repeats: int) -> Trial:
        """What is the candidate's fault is in the trial. What is the host's is raised."""
        trial = Trial(candidate, host := self.plan.host.name)
        try:
            server = self.server(candidate)
        except SettingError as error:
            return trial.drop("fit", str(error))
        self.plan.host.log(f"trying {candidate}")
        self._make_room(server)
        try:
            trial.figures = self._measure(server, candidate, repeats)
        except GateFailure as failure:
            trial.drop(failure.gate, str(failure))
        self._trials += 1
        folder = RESULTS / self.plan.run.id / host / server.name / f"trial-{self._trials}"
        trial.folder = folder
        fetch(self.plan, server.name, Receiver(folder), proof=None, bench=bool(trial.figures))
        self.plan.host.log(f"{candidate}: {trial.outcome}")
        return trial

    def close(self) -> None:
        """If this does not get through, the host does the same by itself."""
        if not self.is_open:
            return
        self.is_open, seen = False, self.plan.seen.service(self.name)
        self.control.halt()
        states = self.plan.agent.remote(live_status.replica_states)
        with suppress(GateFailure):
            if self.pauses and not all(one["running"] for one in states(self.name)):
                self.control.await_room(seen.manifest)
        self.control.remote(tune_lease.give_back)()
        job = self.pauses and self.plan.agent.remote(verification)(self.name, job_id(self.plan))
        if job:
            job["failures"] = dict(self.current.engine.failures)
            follow_job(self.plan, self.name, "resuming", job)
            control_of(self.plan, self.name).enable()
            self.plan.host.log(f"{self.name} is back")

    def _make_room(self, server: Server) -> None:
        write_release(server)
        self.control.halt()
        self.control.await_room(server.deployment.spec.manifest())

    def _measure(self, server: Server, candidate: Candidate, repeats: int) -> dict[str, Any]:
        plan, service, manifest = self.plan, server.service, server.deployment.spec.manifest()
        server.restarts, server.before = [0] * service.replicas, self._reference
        server.proof["release"] = release = server.deployment.release.id
        # The survey does not know which candidate ran last.
        request = start_request(server) | {"is_staged": True}
        with gate("start"):
            plan.agent.remote(lifecycle.switch)(**request)
        await_ready(server)
        check_answers(server)
        if not candidate.settings:
            facts = {"manifest": manifest, "proof": server.proof, "state": {}}
            self._reference = Checkpoint(
                current=release, release=release, has_same_secrets=True, **facts
            )
        samples = user_samples(plan.run, self.name)
        measuring = Measuring(plan, server.name, service, samples, server.restarts, server.proof)
        with gate("requests"), plan.run.file.at("services", self.name):
            record = measuring.benchmark(sweep=[], repeats=repeats)
            figures: dict[str, Any] = record["benchmark"]
            judge_load(server, "benchmark", figures, record["by_replica"])
        check_after_load(server)
        # The others are held to the current settings, and those to nothing.
        server.before, server.is_changed = server.before if candidate.settings else None, True
        check_quality(server, is_strict=True)
        if self._reference and self._reference.proof and not candidate.settings:
            self._reference.proof["quality"] = server.proof["quality"]
        figures["quality"] = {
            k: v for k, v in server.proof["quality"].items() if k != "fingerprint"
        }
        rate = sustained_rate(figures) if service.workload.scenario == "server" else math.inf
        if rate is None:
            raise GateFailure("rate", f"{figures['warnings'][-1]}.")
        if not rate or holds(figures, service.workload.limits.given) is False:
            raise GateFailure("latency", "it does not hold the latency limits.")
        return figures
