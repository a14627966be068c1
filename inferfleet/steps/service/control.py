"""What any rollout does to one service on one host: checkpoint, drain, stop, start, enable."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import gevent
from gevent.event import Event

from inferfleet.accelerators import ACCELERATORS
from inferfleet.accelerators.base import listed
from inferfleet.agent.host import history
from inferfleet.agent.service import checkpoints, draining, lifecycle
from inferfleet.agent.storage import caches
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError, counted
from inferfleet.fleet import Accelerator, Rollout
from inferfleet.fleet.lock import RuntimePin
from inferfleet.plan.host.placement import all_cards
from inferfleet.plan.host.survey import Checkpoint, ObservedReplica, ObservedService
from inferfleet.plan.software.versions import Versions
from inferfleet.probe.jobs import live_status, tasks
from inferfleet.probe.layout import OPEN
from inferfleet.probe.records import Manifest, hosts_in, is_worker
from inferfleet.probe.service.watchdog import HUNG
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import find_results
from inferfleet.steps.console import Report
from inferfleet.steps.context.gate_failure import gate
from inferfleet.steps.context.jobs import Jobs
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.gateway.discovery import gateways
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.typed import P, R, ServiceHandler
from inferfleet.steps.service.api_keys import check_api_key

# An engine's workers take a while to give back its cards, and a server of the user's its port.
FREE_SECONDS = 120
# Between two looks at a worker, while its head starts.
WATCH_SECONDS = 1


def control_of(plan: HostPlan, name: str) -> "ServiceControl":
    return plan.run.call_once(ServiceControl, plan, name)


def unfinished(plan: HostPlan) -> list["ServiceControl"]:
    """This fleet's services on the host that a rollout has begun on, and not finished."""
    names = dict.fromkeys([*plan.owned.services, *plan.services])
    controls = (control_of(plan, name) for name in names if plan.acts_on(name))
    return [control for control in controls if control.checkpoint]


@dataclass
class JointStart:
    """A head passes its gates, then its workers store their proofs, and then it gets requests."""

    head: "ServiceControl"
    head_has_passed: Event = field(default_factory=Event)
    workers_have_passed: Event = field(default_factory=Event)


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
    # What its runtime is pinned to.
    pin: RuntimePin | None = field(init=False)
    # While the other ranks of its replica start beside it.
    joint_start: JointStart | None = None
    # For a rank: its process when it was last known to be well.
    _process: str | None = None
    # The hosts of the replica that a rollback is to give it.
    goal_hosts: Sequence[str] = ()
    # When it stopped taking requests, on the run's clock.
    _out_since: float | None = None

    def __post_init__(self) -> None:
        self.checkpoint, self.pin = self.seen.before, self.seen.pin

    @property
    def seen(self) -> ObservedService:
        return self.plan.seen.service(self.name)

    @property
    def result(self) -> ServiceResult:
        return self.plan.result(self.name)

    @property
    def settings(self) -> Rollout:
        """The defaults, for a service that has left the fleet file."""
        service = self.plan.run.file.fleet.services.get(self.name)
        return service.rollout if service else Rollout()

    @property
    def gateway(self) -> GatewayController | None:
        return gateways(self.plan.run).get(self.name)

    @property
    def linked_hosts(self) -> list[str]:
        """Those with which it forms a replica now, did before the rollout, or is to."""
        run, before = self.plan.run, self.checkpoint
        now = [] if self.seen.stopped else hosts_in(self.seen.manifest)
        earlier = hosts_in(before.manifest) if before and before.running else []
        planned = run.file.fleet.ranks_of(self.name, self.plan.host.name) if run.serves else ()
        return list(dict.fromkeys([*now, *earlier, *planned, *self.goal_hosts]))

    def remote(self, handler: ServiceHandler[P, R], report: Report | None = None) -> Callable[P, R]:
        return partial(self.plan.agent.remote(handler, report), self.name)

    def look(self) -> ObservedService:
        return survey_services(self.plan).service(self.name)

    def log(self, text: str) -> None:
        self.plan.host.log(f"{self.name}: {text}")

    def note(self, event: str, detail: str | None = None) -> None:
        """Add to the host's history."""
        release = self.result.release
        engine = Versions(release, self.result.manifest, self.pin).engine
        self.remote(history.note)(
            event, release, detail, {"engine": engine, **self.plan.run.provenance}
        )

    def open(self, kind: str, rollout: str, driver: str | None) -> None:
        # If any rank of it runs, a revert must start them all.
        hosts = hosts_in(self.seen.manifest)
        ranks = (plan.seen.service(self.name) for plan in self.plan.plans_of(hosts))
        own = (seen for seen in (self.seen, *ranks) if hosts_in(seen.manifest) == hosts)
        is_running = any(not seen.stopped for seen in own)
        opened = self.remote(checkpoints.open_checkpoint)(kind, rollout, driver, is_running)
        self.checkpoint = Checkpoint.model_validate(opened)

    def close(self, keep: bool = False, ended: tuple[str, str] | None = None) -> None:
        self.remote(checkpoints.close_checkpoint)(keep, ended, earlier=self.settings.keep)
        self.checkpoint = None

    def drain(self) -> None:
        timeout = 0 if self.plan.run.is_set("now") else self.settings.drain_timeout
        service = self.plan.services.get(self.name)
        # Before a takeover, the user's own server may have the ports.
        ports = self.seen.manifest.get("ports") or list(service.ports if service else ())
        # The requests of a hung replica never end. The gateway counts by host, so it is not asked.
        hung = {
            port
            for port, one in zip(ports, self.seen.replicas, strict=False)
            if one.verdict == HUNG
        }
        ports = [port for port in ports if port not in hung]
        # A head that is out of the run still has requests, which need this rank.
        head = next(iter(hosts_in(self.seen.manifest)), self.plan.host.name)
        fleet = self.plan.run.file.fleet
        host = head if head in fleet.out or head not in fleet.hosts else self.plan.host.name
        if self.gateway:
            self._go_out()
        with self.plan.timed("drain"), gate("gateway"):
            patience = 0 if hung else timeout
            left = self.gateway.drain(host, patience, self.name) if self.gateway else 0
            if hung or not left:
                with self.plan.progress(f"{self.name}: draining") as report:
                    left = self.remote(draining.await_requests, report)(ports, timeout)
        if left:
            cause = f" that outlasted rollout.drain_timeout, {timeout:g} s" if timeout else ""
            text = f"cutting {counted(left, 'request')}{cause}."
            self.plan.warn(f"{self.name}: {text}")

    def halt(self, for_good: bool = False) -> None:
        """Unless it is `for_good`, a reboot starts it again.

        A rank always stays stopped, or it could join the ranks of the next release.
        """
        self.restarts = self._process = None
        self._go_out()
        with self.plan.progress(f"{self.name}: stopping, by force after 120 s"):
            self.remote(lifecycle.stop if for_good or self.linked_hosts else lifecycle.halt)()
        self.result.state = "stopped" if for_good else "switching"

    def await_room(self, manifest: Manifest) -> None:
        """See that the cards and the ports of the release that is to start are free."""
        cards = {card for replica in manifest.get("cards", []) for card in replica}
        if manifest.get("card_share"):
            others = (
                s for name, s in survey_services(self.plan).services.items() if name != self.name
            )
            cards -= all_cards(*(seen.cards for seen in others))
        deadline = time.monotonic() + min(FREE_SECONDS, self.settings.ready_timeout)
        with gate("cards"), self.plan.progress(f"{self.name}: freeing") as report:
            while cards and (busy := sorted(cards & self._busy_cards())):
                if time.monotonic() > deadline:
                    advice = self.complaint or "See what holds it, with the vendor's tool."
                    raise Failure(f"card {listed(busy)} stays in use after the stop. {advice}")
                report(f"card {listed(busy)} is still in use")
                gevent.sleep(1)
        patience = max(0, deadline - time.monotonic())
        with gate("ports"):
            if problem := self.plan.agent.remote(lifecycle.await_ports)(manifest, patience):
                raise Failure(f"{problem} after the stop. {self.complaint or 'Free it.'}")

    def started(
        self, release: str | None, manifest: Manifest, pin: RuntimePin | None = None
    ) -> None:
        self.restarts, self.pin = [0] * len(manifest["ports"]), pin
        result = self.result
        result.state, result.release, result.manifest = "starting", release, manifest

    def go_back(self, which: str = OPEN) -> None:
        if self.remote(checkpoints.go_back)(which=which, old_secrets=which == OPEN):
            text = "is open to anyone again: the rollout that was to add its api_key is undone."
            self.plan.warn(f"{self.name} {text}")

    def start_from(self, checkpoint: Checkpoint, which: str = OPEN) -> None:
        """Start a checkpoint's release, and verify it against its proof."""
        with self.plan.timed("switch"), gate("start"):
            self.go_back(which)
            self.remote(lifecycle.start_again)()
        self.started(checkpoint.release, checkpoint.manifest, checkpoint.pin)
        self.result.proof, self.result.previous = {}, self.look().previous
        if not (proof := checkpoint.proof):
            self.result.state = "unproven"
            return
        with self.plan.timed("verify"), gate("verification"):
            if is_worker(checkpoint.manifest):
                self.await_head()
            else:
                verify = self.jobs(checkpoint).remote(tasks.verify, "verifying")
                self.await_start(lambda: verify(proof))
        self.remote(lifecycle.set_proof)(release=checkpoint.release, proof=proof)
        self.result.state, self.result.proof = "serving", proof
        if not (self.result.tried or self.result.gate):
            self.result.results = find_results(self.result)

    def await_start(self, wait: Callable[[], object]) -> None:
        """If `wait` fails, and the compile cache may be why, start once more without that."""
        try:
            wait()
        except ConnectionLost:
            raise
        except Failure as failure:
            if not self._sets_cache_aside():
                raise
            self.log(f"starting again without its compile cache: {str(failure).splitlines()[0]}")
            self._start_without_cache(wait)

    def await_head(self) -> None:
        """For a worker: fail as soon as its process ends, until its head has passed."""
        look, joint = self.remote(live_status.rank_state), self.joint_start
        passed = joint.head_has_passed if joint and joint.head is not self else None
        first = now = look()
        while now["process"] and now["process"] == first["process"]:
            if self.restarts and now["restarts"] > self.restarts[0]:
                break
            if not passed or passed.is_set():
                return
            passed.wait(WATCH_SECONDS)
            now = look()
        how = f"exited ({now['last_exit']})" if now["last_exit"] else "was started again"
        raise Failure(self.explain(f"rank {self.result.manifest['rank']['index']} {how}."))

    def explain(self, what: str) -> str:
        """With its log, and the likely cause in that."""
        return self.remote(live_status.explain_rank)(what, _failures(self.result.manifest))

    def _sets_cache_aside(self) -> bool:
        """A rank that is started again alone would never rejoin."""
        if hosts_in(self.result.manifest):
            return False
        with suppress(Failure):
            return self.remote(caches.set_cache_aside)([*_failures(self.result.manifest)])
        return False

    def _start_without_cache(self, wait: Callable[[], object]) -> None:
        try:
            self.remote(lifecycle.halt)()
            self.await_room(self.result.manifest)
            self.remote(lifecycle.start_again)()
            wait()
        except Failure:
            with suppress(Failure):
                self.remote(caches.settle_cache)(was_at_fault=False)
            raise
        self.remote(caches.settle_cache)(was_at_fault=True)
        self.note("cache dropped", "it has started only without its compile cache")
        self.plan.warn(f"{self.name}: its compile cache broke the start, and was dropped.")

    def check_key(self, runs: Checkpoint) -> None:
        """See that a release which has been started again still requires its API key."""
        if runs.proof and not is_worker(runs.manifest):
            check_api_key(self.jobs(runs), runs.proof["dialect"], runs.manifest)

    def jobs(self, runs: Checkpoint) -> Jobs:
        """On a checkpoint's release, which may be slower to start than the fleet file's."""
        timeout = max(self.settings.ready_timeout, (runs.proof or {}).get("ready_timeout", 3600))
        return Jobs(self.plan, self.name, self.restarts or [], timeout, _failures(runs.manifest))

    def enable(self) -> None:
        if hosts_in(self.result.manifest):
            self._process = self.remote(live_status.rank_state)()["process"]
        if (joint := self.joint_start) and joint.head is self:
            joint.head_has_passed.set()
            joint.workers_have_passed.wait()
        if self.gateway and self.plan.host.name in self.gateway.served[self.name]:
            with self.plan.timed("admit"), gate("gateway"):
                self.gateway.enable(self.plan.host.name, self.look(), self.name)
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
        """A reboot leaves no exit, and sets the counts back. It counts only for a rank."""
        if self.restarts is not None and self._process:
            return bool(self.remote(live_status.rank_state)()["process"] != self._process)
        return self.restarts is not None and any(
            now.restarts > before or (not now.running and now.last_exit)
            for now, before in zip(self._replicas(), self.restarts, strict=False)
        )

    def _replicas(self) -> list[ObservedReplica]:
        states = self.remote(live_status.replica_states)()
        return [ObservedReplica(answers=False, **state) for state in states]

    def _busy_cards(self) -> set[int]:
        kind = self.plan.accelerator.kind
        if not ACCELERATORS[kind].has_cards:
            return set()
        listing = self.plan.agent.remote(live_status.list_cards)(query=ACCELERATORS[kind].query)
        try:
            return {*ACCELERATORS[kind].hardware(Accelerator(kind=kind), {"cards": listing}).busy}
        except SettingError as error:
            raise Failure(str(error)) from None


def _failures(manifest: Manifest) -> dict[str, str]:
    engine = ENGINES.get(manifest.get("engine", ""))
    return {**engine.failures} if engine else {}
