"""The step of `bench`: measures what is running, on all hosts at once."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from pyinfra.api.operation import OperationMeta

from inferfleet.agent.background import benches
from inferfleet.artifacts.loadgen import installed_loadgen
from inferfleet.artifacts.local import attachments
from inferfleet.engines import ENGINES
from inferfleet.engines.settings import plain_env
from inferfleet.errors import Failure
from inferfleet.fleet import Service
from inferfleet.fleet.inputs.samples import Samples
from inferfleet.plan.software.locks import target_of
from inferfleet.plan.workloads.benches import (
    bench_dialect,
    bench_plan,
    loadgen_load,
    loadgen_plan,
    replica_price,
    runner_settings,
    samples_of,
)
from inferfleet.probe.jobs.bench import bench, harness
from inferfleet.probe.layout import TUNE_SUFFIX
from inferfleet.probe.llm.client import Dialect
from inferfleet.probe.loadgen.mlperf.logs import complaint
from inferfleet.probe.records import Proof, Quality, is_worker
from inferfleet.probe.service import evidence
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.operations import announce, together
from inferfleet.steps.context.run import HostPlan, PreflightError, Run
from inferfleet.steps.install.artifacts import loadgen_artifact
from inferfleet.steps.install.distribution import deliver
from inferfleet.steps.install.transfer import sending_files
from inferfleet.steps.rpc.connection import ConnectionLost, Payload, sending
from inferfleet.steps.service.evidence import fetch_evidence

_Task = Callable[..., Awaitable[dict[str, Any]]]


def run_bench(plan: HostPlan) -> OperationMeta:
    """Measure each service as its `workload` and `bench` say, and fetch the results."""
    run = plan.run
    run.pursue("benchmark")
    run.call_once(_read_inputs, run)
    heads = (name for name in plan.services if not is_worker(plan.seen.service(name).manifest))
    announce(plan, [f"put load on {name}, to measure it" for name in heads])
    return together(plan, "Benchmark", lambda: run.each(_bench_host, run.plans.values()))


def user_samples(run: Run, name: str) -> Samples | None:
    def read() -> Samples | None:
        with run.file.at("services", name):
            samples = samples_of(run.file.fleet.services[name])
        run.warn(samples.notes if samples else ())
        return samples

    return run.call_once(read, key=name)


@dataclass(frozen=True)
class Measuring:
    """A service that runs, or a trial of one, and how it is to be measured."""

    plan: HostPlan
    name: str
    service: Service
    samples: Samples | None
    restarts: list[int]
    # Its proof, or what there is of one: the release, the dialect and any caveats.
    proof: Proof

    def benchmark(self, **changes: Any) -> dict[str, Any]:
        """With our own client. `changes` are to the plan that the service has."""
        return self._send_load(bench_plan(self.service) | changes, {})

    def loadgen(self) -> dict[str, Any]:
        """With our own client, on the schedule of MLPerf's LoadGen."""
        plan, target = self.plan, target_of(self.plan.seen.machine)
        artifact = plan.run.call_once(loadgen_artifact, target, key=target)
        deliver(plan, "", artifact)
        library = str(plan.seen.layout.stored(artifact.store, artifact.item))
        about = {"workload": loadgen_load(self.service)}
        return self._send_load(loadgen_plan(self.service) | {"library": library}, about)

    def _send_load(self, plan: dict[str, Any], about: dict[str, Any]) -> dict[str, Any]:
        prompts = ""
        if self.samples:
            chat = bench_dialect(self.service, self.proof["dialect"])["chat"]
            sent = self.samples.as_sent(chat, self.service.load["output_tokens"])
            caveats = [*self.proof.get("caveats", []), *sent.notes]
            about = about | {"prompts": sent.identity, "caveats": caveats}
            prompts = json.dumps({"samples": sent.samples})
            self.plan.run.warn(sent.notes)
        self._begin(prompts)
        record = self._run(bench, about, plan=plan)
        # With the figures, because a trial of `tune` has nothing else.
        name = self.name.removesuffix(TUNE_SUFFIX)
        if price := replica_price(self.plan.run.file.fleet, name, self.plan.host.name):
            record["benchmark"]["cost_per_hour"] = price
        return record

    def own_command(self) -> dict[str, Any]:
        own = self.service.bench
        self._begin("")
        files = attachments(self.service, for_bench=True)
        with sending_files(self.plan, "bench.files", files) as (entries, payload):
            self.plan.agent.remote(benches.put_harness)(self.name, entries, payload)
        about = {"command": {"argv": own.command, "collect": own.collect}}
        replicas = range(len(self.plan.result(self.name).manifest["ports"]))
        envs = [plain_env({}, self.service.for_replica(self.plan.host.name, n)) for n in replicas]
        return self._run(harness, about, env=envs, timeout=own.timeout)

    def _begin(self, prompts: str) -> None:
        payload = Payload(len(prompts), [prompts.encode()])
        self.plan.agent.remote(benches.begin_bench)(self.name, sending(payload))

    def _run(self, task: _Task, about: dict[str, Any], **arguments: Any) -> dict[str, Any]:
        plan, service = self.plan, self.service
        engine = plan.result(self.name).manifest.get("engine")
        record: dict[str, Any] = {
            "run": plan.run.id,
            **{key: self.proof.get(key) for key in ("release", "caveats") if key in self.proof},
            "dialect": bench_dialect(service, self.proof["dialect"]),
            "workload": service.load,
            **about,
        }
        failures = ENGINES.get(engine or "", ENGINES[service.engine]).failures
        jobs = Jobs(plan, self.name, self.restarts, service.rollout.ready_timeout, failures)
        settings = runner_settings(service, plan.accelerator.kind, engine)
        with plan.timed("benchmark"):
            return jobs.remote(task, "measuring")(record=record, **settings, **arguments)


def require_no_failures(record: Mapping[str, Any]) -> None:
    if (figures := record.get("benchmark", {})).get("failed"):
        commonest = next(iter(figures["error_counts"]))
        counts = f"{figures['failed']} of {figures['num_prompts']}"
        raise Failure(f"{counts} requests failed: {commonest}")
    if "loadgen" in figures and not figures["loadgen"]["valid"]:
        raise Failure(f"{complaint(figures['loadgen'])}.")


def _read_inputs(run: Run) -> None:
    """So that a fault in one is found before any host gets load."""
    names = dict.fromkeys(name for plan in run.plans.values() for name in plan.services)
    if not names:
        raise PreflightError("" if run.failures else "The fleet file gives these hosts no service.")
    try:
        for name in names:
            user_samples(run, name)
            with run.file.at("services", name):
                attachments(service := run.file.fleet.services[name], for_bench=True)
                if service.bench.loadgen:
                    loadgen_plan(service)
                    installed_loadgen()
    except Failure as failure:
        raise PreflightError(str(failure)) from None


def _bench_host(plan: HostPlan) -> None:
    """One service after another, so that none is measured while another has load."""
    plan.run.worth_recording = True
    for name in plan.services:
        result = plan.result(name)
        result.proof, result.results = {}, None
        try:
            _bench(plan, name)
        except ConnectionLost as lost:
            result.state = "unreachable"
            plan.fail(f"{lost} The benchmark goes on there: fetch it with collect.")
            return
        except Failure as failure:
            plan.fail(f"{name}: {failure}")


def _bench(plan: HostPlan, name: str) -> None:
    seen, result = plan.seen.service(name), plan.result(name)
    service = plan.services[name].on_cards(len(seen.replicas))
    proof = seen.proof or seen.passed
    if not (proof and seen.answers):
        raise Failure(f"it is {seen.state}, so there is nothing to measure. Run serve first.")
    if is_worker(seen.manifest):
        # Its head measures the replica. The lock keeps a deploy from stopping this part of it.
        plan.agent.lock()
        return
    if Dialect(**proof["dialect"]).task != service.task:
        raise Failure(f"what runs here is not for task {service.task}. Run serve first.")
    plan.agent.lock()
    plan.agent.persevere()
    measuring = Measuring(plan, name, service, user_samples(plan.run, name), seen.restarts, proof)
    try:
        with plan.run.file.at("services", name):
            ours = measuring.loadgen if service.bench.loadgen else measuring.benchmark
            record = measuring.own_command() if service.bench.command else ours()
    except ConnectionLost:
        raise
    except Failure:
        result.state = "failed"
        with suppress(Failure):
            record = plan.agent.remote(evidence.measurements)(name=name)["bench"]
            result.proof = record if record.get("run") == plan.run.id else {}
            fetch_evidence(plan, name, bench=bool(result.proof))
        raise
    result.proof = cast(Proof, record)
    # As it was verified, for the report and for `compare`. Its drift is no news.
    if quality := proof.get("quality"):
        result.proof["quality"] = cast(Quality, {k: v for k, v in quality.items() if k != "drift"})
    fetch_evidence(plan, name, bench=True)
    require_no_failures(record)
