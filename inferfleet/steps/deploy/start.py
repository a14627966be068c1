"""What `serve` does to one service on one host: switch it, wait for it, and verify it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pyinfra.context import ctx_host

from inferfleet.agent.service import lifecycle, takeover
from inferfleet.agent.service.lifecycle import StartRequest
from inferfleet.errors import Failure
from inferfleet.plan.host.survey import Checkpoint
from inferfleet.plan.release.confinement import obstacle, strays
from inferfleet.plan.release.drift import differences
from inferfleet.plan.software.versions import Versions
from inferfleet.plan.validate.checks import takes_over
from inferfleet.plan.validate.ranks import FELL_BACK
from inferfleet.probe.devices import usage
from inferfleet.probe.jobs import tasks
from inferfleet.probe.records import Proof, is_worker, items_of, without_figures
from inferfleet.probe.service import ranks
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.server import Server
from inferfleet.steps.deploy.host_update import ServiceAction
from inferfleet.steps.deploy.warm_start import read_weights_ahead, receive_cache
from inferfleet.steps.driver.upgrade import running_driver
from inferfleet.steps.install.staging import supervisord_item, write_release
from inferfleet.steps.quality import baselines
from inferfleet.steps.quality.comparison import ask_old_release, check_quality
from inferfleet.steps.quality.gates import check_after_load
from inferfleet.steps.quality.own_gates import code_hash
from inferfleet.steps.resolve.servers import revision_of, servers
from inferfleet.steps.service.api_keys import check_api_key
from inferfleet.steps.service.control import ServiceControl, control_of

PROOF_FORMAT = 1

# Passes by returning, and fails by raising Failure.
Gate = Callable[[Server], None]


@dataclass(frozen=True)
class Deploy(ServiceAction):
    """A server that is not yet as it should be, and the gates that it must pass."""

    server: Server
    prove: Sequence[Gate]

    @property
    def control(self) -> ServiceControl:
        return control_of(self.server.plan, self.server.name)

    @property
    def step_names(self) -> list[str]:
        return [step.__name__ for step in self.prove]

    @property
    def code(self) -> dict[str, str]:
        run = self.server.plan.run
        hashes = {step.__name__: code_hash(run, step) for step in self.prove}
        return {name: digest for name, digest in hashes.items() if digest}

    @property
    def goal_versions(self) -> Versions:
        return self.server.deployment.versions

    @property
    def changes(self) -> list[str]:
        return differences(self.server.deployment)

    @property
    def start_reason(self) -> str | None:
        """If one rank of a replica must start, all must."""
        others = (f"{one.host} must start" for one in self._ranks if _start_reason(one))
        return _start_reason(self.server) or next(others, None)

    @property
    def needs_proof(self) -> bool:
        lacking = (one.deployment.needs_proof(self.step_names, self.code) for one in self._ranks)
        return bool(self.start_reason) or any(lacking)

    @property
    def _ranks(self) -> list[Server]:
        server, rank = self.server, self.server.deployment.spec.rank
        if not rank:
            return [server]
        plans = server.plan.plans_of(rank.hosts)
        return [one for plan in plans for one in servers(plan) if one.name == server.name]

    @property
    def is_due(self) -> bool:
        seen = self.server.deployment.seen
        return self.needs_proof or seen.exposed or not seen.answers

    @property
    def takes_over(self) -> bool:
        return takes_over(self.server.service, self.server.deployment.seen)

    @property
    def interrupts(self) -> bool:
        if self.takes_over:
            return not self.control.seen.before
        return self.needs_proof and super().interrupts

    @property
    def description(self) -> str:
        name, deployment = self.server.name, self.server.deployment
        if reason := self.start_reason:
            if self.takes_over:
                reason = f"takes over, by: {self.server.service.rollout.replaces}"
            return f"start and verify release {deployment.release.id} of {name} ({reason})"
        if deployment.seen.exposed:
            return f"close the internal ports of {name} again"
        if self.needs_proof:
            return f"verify release {deployment.release.id} of {name}, without a restart"
        return f"wait for {name}, which runs but does not answer"

    def prepare(self) -> None:
        deployment = self.server.deployment
        # A new driver names the cache, and may take a reboot.
        if not self.start_reason or deployment.new_driver:
            return
        if deployment.seen.current != deployment.release.id:
            receive_cache(self.server)
        if deployment.seen.running or self.takes_over:
            read_weights_ahead(self.server)

    def withdraw(self) -> None:
        server, control = self.server, self.control
        if problem := obstacle(server.deployment):
            raise GateFailure("cards", str(problem))
        if self.start_reason:
            server.plan.agent.remote(lifecycle.require_staged)(**start_request(server))
        if self.needs_proof:
            control.drain()
        server.before = before = control.checkpoint
        server.is_changed = bool(before) and self._differs_from_before()
        if before and server.is_changed and self.needs_proof:
            self._complete_proof_of(before)

    def _complete_proof_of(self, before: Checkpoint) -> None:
        """While the old release runs, find out what the gates need and its proof does not say."""
        control, service, seen = self.control, self.server.service, self.server.deployment.seen
        still_runs = control.restarts is not None and seen.answers
        is_same = seen.current == before.release and seen.started == before.state.get("started")
        if not (before.proof and still_runs and is_same) or is_worker(before.manifest):
            return
        steps = set(self.step_names)
        if "check_answers" in steps:
            baselines.find_routes(control, before)
            ask_old_release(self.server, control, before)
        needs_speed = (
            "benchmark" in steps
            and service.rollout.max_slowdown is not None
            and not baselines.stored_baseline(service, before.proof)
            and baselines.is_comparable(service, before)
        )
        needs_replies = (
            "check_answers" in steps
            and bool(steps & {"warm_up", "benchmark"})
            and bool(before.proof.get("samples"))
            and service.task == "generate"
            and before.manifest["model"]["id"] == self.server.deployment.spec.model.id
            and not baselines.stored_under_load(service, before.proof)
        )
        if needs_speed or needs_replies:
            baselines.measure_baseline(control, before, for_speed=needs_speed)

    def stop(self) -> None:
        server, control = self.server, self.control
        if not self.start_reason:
            return
        with server.plan.timed("switch"):
            # Or a reboot would start it on half a driver.
            control.halt(for_good=bool(server.deployment.new_driver))
            if self.takes_over and (command := server.service.rollout.replaces):
                ports = list(server.service.ports)
                control.complaint = control.remote(takeover.replace)(command=command, ports=ports)

    def start(self) -> None:
        server, control = self.server, self.control
        deployment, result = server.deployment, server.result
        if self.start_reason:
            with server.plan.timed("switch"):
                self._switch()
        elif deployment.seen.exposed:
            control.remote(lifecycle.close_ports)()
        elif not deployment.seen.proof and not deployment.seen.answers:
            # An interrupted run started it, and it has yet to come up.
            result.state = "starting"
        server.restarts = control.restarts or server.restarts
        if self.needs_proof:
            self._begin_proof()
        if deployment.spec.is_worker:
            with server.plan.timed("wait for the head"), gate("start"):
                control.await_head()
                _require_own_cards(server)
            # What its head has been verified with. The figures stay there, to count once.
            server.proof |= without_figures(self._ranks[0].proof) | server.proof
        else:
            self._pass_gates()
        if self.needs_proof:
            with server.plan.timed("store the proof"):
                control.remote(lifecycle.set_proof)(deployment.release.id, server.proof)
                control.note("passed")
        result.state = "serving"
        control.enable()
        if deployment.spec.rank and self.start_reason:
            _warn_of_network(server)

    def _pass_gates(self) -> None:
        server = self.server
        await_ready(server, may_start_again=bool(self.start_reason))
        self.control.note_outage("until_ready")
        if not self.needs_proof:
            return
        # While it counts as starting, so that one that is open to all is stopped.
        if server.service.api_key:
            check_api_key(server.jobs, server.proof["dialect"], server.deployment.spec.manifest())
        server.result.state = "unproven"
        for name, step in zip(self.step_names, self.prove, strict=True):
            with server.plan.timed(name.replace("_", " ")), gate(name):
                _pass_through(step, server)
        check_after_load(server)
        check_quality(server)

    def _differs_from_before(self) -> bool:
        before, deployment = self.control.checkpoint, self.server.deployment
        now = (deployment.release.id, running_driver(self.server.plan))
        return bool(deployment.new_driver or (before and now != (before.release, before.driver)))

    def _switch(self) -> None:
        server, control = self.server, self.control
        deployment, manifest = server.deployment, server.deployment.spec.manifest()
        if server.is_replanned and not deployment.release_is_in_place:
            write_release(server)
        if server.is_replanned:
            receive_cache(server)
        control.await_room(manifest)
        with gate("start"):
            request = start_request(server)
            server.result.previous = server.plan.agent.remote(lifecycle.switch)(**request)
        control.started(deployment.release.id, manifest, deployment.spec.environment.pin)
        control.note("started", self.start_reason)

    def _begin_proof(self) -> None:
        """Until the new proof is stored the host has none, so a run cut short is finished later."""
        server, deployment = self.server, self.server.deployment
        self.control.remote(lifecycle.set_proof)(release=deployment.release.id, proof=None)
        server.proof |= Proof(
            format=PROOF_FORMAT,
            key=deployment.proof_key,
            release=deployment.release.id,
            driver=deployment.spec.hardware.driver,
            run=server.plan.run.id,
            began=datetime.now(UTC).isoformat(timespec="seconds"),
            steps=self.step_names,
            workload=server.load,
            caveats=deployment.launches[0].caveats,
            ready_timeout=server.service.rollout.ready_timeout,
        )
        if self.code:
            server.proof["code"] = self.code
        server.result.proof, server.result.results = server.proof, None


@dataclass(frozen=True)
class Decommission(ServiceAction):
    """A service that is stopped, and stays installed."""

    place: ServiceControl
    why: str = "has left the fleet file"

    @property
    def control(self) -> ServiceControl:
        return self.place

    @property
    def description(self) -> str:
        return f"stop {self.control.name}, which {self.why}"

    @property
    def goal_versions(self) -> None:
        return None

    def stop(self) -> None:
        self.control.halt(for_good=True)

    def start(self) -> None:
        self.control.note("stopped", f"it {self.why}")


def _pass_through(step: Gate, server: Server) -> None:
    try:
        # As in the playbook itself, `from pyinfra import host` gives this host.
        with ctx_host.use(server.plan.host):
            step(server)
    except Failure:
        raise
    except Exception:
        # A playbook's own step may raise anything, and that must fail only its host.
        raise Failure(f"a gate of the playbook broke:\n{traceback.format_exc().rstrip()}") from None


def await_ready(server: Server, may_start_again: bool = False) -> None:
    deployment = server.deployment
    fixed_length, quirks = deployment.spec.engine.fixed_length, deployment.launches[0].dialect

    def wait() -> None:
        ready = server.jobs.remote(tasks.ready, "starting")
        server.proof["dialect"] = ready({**fixed_length}, server.service.request, {**quirks})

    with server.plan.timed("wait until ready"), gate("start"):
        if may_start_again:
            control_of(server.plan, server.name).await_start(wait)
        else:
            wait()
        _require_own_cards(server)
    server.log("ready")


def _require_own_cards(server: Server) -> None:
    look_for_strays = server.plan.agent.remote(usage.stray_complaint)
    if server.deployment.spec.cards and (complaint := look_for_strays(server.name)):
        raise Failure(complaint)


def _start_reason(server: Server) -> str | None:
    return server.deployment.start_reason or strays(server.deployment.host, server.name)


def _warn_of_network(server: Server) -> None:
    agent, fleet = server.plan.agent, server.plan.run.file.fleet
    has_rdma = "NCCL_IB_HCA" in server.deployment.launches[0].env
    if has_rdma and agent.remote(ranks.uses_tcp)(server.name):
        server.warn(FELL_BACK)
    if unheard := agent.remote(ranks.unheard_peers)(server.name):
        cause = f"it cannot reach port {fleet.watchdog_port} of {name_hosts(unheard)}"
        server.warn(f"{cause}, so its watchdog cannot restart the replica. Open that port.")


def start_request(server: Server) -> StartRequest:
    """What the agent needs to know to start a staged release."""
    deployment, tool = server.deployment, supervisord_item(server.plan)
    needs = items_of(deployment.spec.manifest()) + ([("tools", tool)] if tool else [])
    pin = deployment.spec.environment.pin
    return {
        "name": server.name,
        "release": deployment.release.id,
        "secrets": deployment.secrets_file,
        "needs": [f"{kind}/{item}" for kind, item in needs],
        "is_staged": not deployment.release_is_in_place,
        "origin": {
            "fleet": server.plan.run.origin,
            "supervisord": tool,
            "revision": revision_of(server),
            "cache": deployment.spec.cache if server.service.rollout.share_caches else None,
            "pin": pin and pin.model_dump(exclude_defaults=True),
        },
    }
