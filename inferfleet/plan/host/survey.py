"""The probe's survey of a host, as planning reads it."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    GetPydanticSchema,
    SerializeAsAny,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from inferfleet.accelerators.system import System
from inferfleet.engines.base import Toolchain
from inferfleet.fleet.lock import RuntimePin
from inferfleet.fleet.versions import agree
from inferfleet.plan.gateway.routing import Routing
from inferfleet.plan.gateway.shared import SHARED_FORMAT, SharedRouting
from inferfleet.plan.software.model_files import ModelFolder
from inferfleet.plan.software.versions import Versions
from inferfleet.probe.layout import LAST, SUPERVISOR_PREFIX, Layout
from inferfleet.probe.records import Manifest, Proof, Verdict, WatchdogSettings, items_of
from inferfleet.probe.service.watchdog import FAILING, GIVEN_UP, HUNG, OK, VERIFYING


def _unless_damaged(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


# For a record that `serve` can do without, and writes again.
_OR_NONE = WrapValidator(_unless_damaged)
# Any mapping, so that no key of another version's record is lost.
_AS_IT_IS = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))


def _by_format(record: Any) -> Any:
    is_shared = isinstance(record, dict) and record.get("format") == SHARED_FORMAT
    return SharedRouting.model_validate(record) if is_shared else record


_AnyRouting = Annotated[SerializeAsAny[Routing], BeforeValidator(_by_format)]


class ObservedFolder(BaseModel, defer_build=True):
    # The folder itself or, until it is made, the nearest above it.
    path: str
    is_read_only: bool = False
    is_noexec: bool = False
    is_writable: bool = True


class ObservedReplica(BaseModel, defer_build=True):
    enabled: bool
    running: bool
    answers: bool
    pid: int
    restarts: int
    last_exit: str | None
    uptime: float | None = None
    # None where no watchdog judges it.
    watchdog: Annotated[Verdict, _AS_IT_IS] | None = None

    def model_post_init(self, context: Any) -> None:
        # Its health route may well answer.
        self.answers &= self.verdict != HUNG

    @property
    def verdict(self) -> str:
        return (self.watchdog or {}).get("verdict", OK)

    def mark_hung(self) -> None:
        self.answers, self.watchdog = False, {**(self.watchdog or {}), "verdict": HUNG}


class ObservedWatchdog(BaseModel, defer_build=True):
    # Of its code. None if it is not installed, or is damaged.
    version: str | None = None
    running: bool = False


class Checkpoint(BaseModel, defer_build=True):
    """A service as it was before a rollout. One made of a `previous` link has no `rollout`."""

    # The playbook that took it, and the run in which that rollout began.
    kind: str = "serve"
    rollout: str = ""
    # What was current, and what to return to: the same, unless only `previous` had ever passed.
    current: str | None
    release: str | None
    manifest: Annotated[Manifest, _AS_IT_IS]
    proof: Annotated[Proof, _AS_IT_IS] | None
    state: dict[str, Any]
    driver: str | None = None
    running: bool = True
    has_same_secrets: bool
    # The run that has stopped a server of the user's, and which of our ports that had.
    replaced_in: str | None = None
    replaced_ports: list[int] = []
    # Its name on the host.
    which: str = LAST

    @property
    def revision(self) -> str | None:
        return self.state.get("revision")

    @property
    def pin(self) -> RuntimePin | None:
        with suppress(ValidationError):
            return RuntimePin.model_validate(self.state.get("pin"))
        return None

    @property
    def versions(self) -> Versions:
        return Versions(self.release, self.manifest, self.pin)

    def was_moved(self, now: "ObservedService") -> bool:
        """To other cards by the fleet file, and not by a fault. That changes no release id."""
        has_other_cards = self.manifest.get("cards") != now.manifest.get("cards")
        return has_other_cards and self.revision not in (None, now.revision)

    def has_changed(self, release: str | None, proof: Proof | None) -> bool:
        """Whether a service with this release and proof has been installed or changed since."""
        driver = (proof or {}).get("driver")
        has_new_driver = self.driver and driver and not agree(self.driver, driver)
        return bool(self.current != release or has_new_driver)


class ObservedGateway(BaseModel, defer_build=True):
    record: Annotated[_AnyRouting | None, _OR_NONE] = None
    running: bool = False
    enabled: bool = False
    config: str = ""
    unit: str = ""
    # The layout that HAProxy has loaded, and the state of each replica in it.
    layout: str | None = None
    servers: dict[str, str] = {}
    # The digests of the keys and certificates that it has.
    keys: list[str] = []
    certificates: list[str] = []
    # A shared one's other files, by path, and whether its keepalived runs.
    files: dict[str, str] = {}
    keepalived_runs: bool = False

    @property
    def is_shared(self) -> bool:
        return isinstance(self.record, SharedRouting) if self.record else bool(self.files)


class ObservedService(BaseModel, defer_build=True):
    # Its owner: a fleet's name, or the path of a fleet file that has none.
    fleet: str | None = None
    current: str | None = None
    previous: str | None = None
    manifest: Annotated[Manifest, _AS_IT_IS] = {}
    digests: dict[str, str | None] = {}
    unit_digest: str | None = None
    secrets_digest: str | None = None
    stale: bool = False  # Unused, and kept for compatibility.
    replicas: list[ObservedReplica] = []
    proof: Annotated[Proof, _AS_IT_IS] | None = None
    # Its internal ports must be closed, and the rules that close them are gone.
    exposed: bool = False
    # The batch that has stopped it, and will start it again.
    paused_by: str | None = None
    # What the runtimes of its current and its previous release were resolved to.
    pin: Annotated[RuntimePin | None, _OR_NONE] = None
    previous_pin: Annotated[RuntimePin | None, _OR_NONE] = None
    # The digests that its files were written with, and whether systemd has the release's unit.
    written: dict[str, str] = {}
    unit_is_own: bool = True
    # The first replica's launch script, and the digest of each secret.
    launch: str = ""
    secrets: dict[str, str] = {}
    started: float | None = None
    gateway_addresses: list[str] = []
    # Its checkpoints: that of a rollout that has not ended, and that of the last to change it.
    before: Checkpoint | None = None
    last: Checkpoint | None = None
    # Those before the last, as far as rollout.keep asks.
    older: list[Checkpoint] = []
    # What the releases of unequal hosts share, if they come from the same settings.
    revision: str | None = None
    # The kind and id of the last rollout that it has seen succeed.
    ended: tuple[str, str] | None = None
    # The release's latest verification record, which may be from an earlier start.
    passed: Annotated[Proof, _AS_IT_IS] | None = None
    # As probe/service/damage.py words them: faults beside its release, in it, and in proof.json.
    damage: list[str] = []
    release_damage: list[str] = []
    proof_damage: str | None = None
    # Where no manifest names its ports: those that its processes listen on.
    held_ports: list[int] = []
    watchdog: Annotated[WatchdogSettings, _AS_IT_IS] = {}
    has_enabled_file: bool = False

    @property
    def pins(self) -> list[RuntimePin]:
        return [pin for pin in (self.pin, self.previous_pin) if pin]

    @property
    def versions(self) -> Versions:
        return Versions(self.current, self.manifest, self.pin)

    @property
    def is_batch(self) -> bool:
        return bool(self.manifest.get("batch"))

    @property
    def cards(self) -> tuple[tuple[int, ...], ...]:
        """What each replica holds, or will take again when its supervisor restarts it."""
        return () if self.stopped else tuple(map(tuple, self.manifest.get("cards", [])))

    @property
    def card_share(self) -> float:
        return self.manifest.get("card_share") or 1

    @property
    def ports(self) -> list[int]:
        ports = [*self.manifest.get("ports", []), *self.manifest.get("internal_ports", [])]
        return [] if self.stopped else ports or self.held_ports

    @property
    def running(self) -> bool:
        return bool(self.replicas) and all(replica.running for replica in self.replicas)

    @property
    def answers(self) -> bool:
        return bool(self.replicas) and all(replica.answers for replica in self.replicas)

    @property
    def verdicts(self) -> set[str]:
        return {replica.verdict for replica in self.replicas}

    @property
    def restarts(self) -> list[int]:
        return [replica.restarts for replica in self.replicas]

    @property
    def stopped(self) -> bool:
        is_up = any(replica.enabled or replica.pid for replica in self.replicas)
        return not is_up and not self.paused_by

    def holds(self, bind: str, port: int) -> bool:
        """Whether one of its engines would be in the way of a server on that address."""
        if self.is_batch:
            return False
        if not self.manifest:
            return port in self.held_ports
        replicas = zip(self.manifest.get("ports", []), self.replicas, strict=False)
        addresses = {bind, self.manifest.get("bind")}
        overlap = len(addresses) == 1 or bool(addresses & {"0.0.0.0", "::"})
        return overlap and any(own == port and replica.pid for own, replica in replicas)

    @property
    def state(self) -> str:
        if not self.current:
            return "not installed" if self.stopped else "damaged"
        if self.manifest.get("trial"):
            return "trial ended" if self.stopped else "trial running"
        if self.is_batch:
            return "batch ended" if self.stopped else "batch running"
        if GIVEN_UP in self.verdicts:
            return GIVEN_UP
        if self.stopped:
            return "stopped"
        if self.exposed:
            return "exposed"
        if not self.running:
            return "paused" if self.paused_by else "down"
        if not self.answers:
            return HUNG if HUNG in self.verdicts else "not answering"
        held = (verdict for verdict in (FAILING, VERIFYING) if verdict in self.verdicts)
        return next(held, "serving" if self.proof else "unproven")


class Fabric(BaseModel, defer_build=True):
    """A host's end of the network that its replica talks over."""

    address: str
    interface: str
    mtu: int
    rdma: tuple[str, ...]
    named_address: str


class DrainMark(BaseModel, defer_build=True):
    reason: str
    operator: str | None = None
    since: str | None = None

    def __str__(self) -> str:
        return f"{self.reason} ({self.operator}, {self.since})" if self.since else self.reason


class Survey(BaseModel, defer_build=True):
    root: Path
    supervisor: str
    installed: bool
    machine: dict[str, Any]
    # The items that are whole.
    stores: dict[str, list[str]]
    # For each path asked about, its files with size and time; None if it is not there.
    paths: dict[str, dict[str, tuple[int, int]] | None]
    missing_volumes: list[str] = []
    port_problems: dict[int, str | None]
    ports_in_use: list[int] = []
    services: dict[str, ObservedService]
    # Services under systemd that this login, having no root, cannot manage.
    system_services: list[str]
    # The small files that were asked for, and the outcomes of the engines' version queries.
    texts: dict[str, str | None] = {}
    queries: dict[str, dict[str, Any]] = {}
    listening: list[int] = []
    # What nftables could close here: "all ports", "named ports" or nothing. Only when asked.
    firewall: str | None = None
    system: System = System()
    port_owners: dict[int, str] = {}
    # The id of each image that is said to be on the host.
    images: dict[str, str | None] = {}
    # What pruning would delete.
    leftovers: list[str] = []
    gateways: dict[str, ObservedGateway] = {}
    # The operator who holds the lock.
    deploying: str | None = None
    # Models on the host by path, those in its store by id, and what each service could compile.
    models: dict[str, ModelFolder] = {}
    stored_models: dict[str, ModelFolder] = {}
    toolchains: dict[str, Toolchain | None] = {}
    # What is wrong with each of the other items, by STORE/ITEM.
    damaged: dict[str, str] = {}
    # By their names in the root folder, which is "" itself.
    folders: dict[str, ObservedFolder] = {}
    # By service, or under WHOLE_HOST.
    drained: dict[str, DrainMark] = {}
    watchdog: ObservedWatchdog = ObservedWatchdog()

    @property
    def layout(self) -> Layout:
        return Layout(self.root, self.supervisor)

    def service(self, name: str) -> ObservedService:
        return self.services.get(name) or ObservedService()

    def has(self, store: str, item: str) -> bool:
        """Whole or damaged."""
        return item in self.stores[store] or f"{store}/{item}" in self.damaged

    def item_damage(self, name: str) -> list[str]:
        """What is wrong with the items that the service's current release needs."""
        seen = self.service(name)
        lacking = [(s, item) for s, item in items_of(seen.manifest) if item not in self.stores[s]]
        faults = [self.damaged.get(f"{s}/{item}", f"{s}/{item} is missing") for s, item in lacking]
        has_tool = any(item.startswith(SUPERVISOR_PREFIX) for item in self.stores.get("tools", ()))
        if seen.current and self.supervisor == "supervisord" and not has_tool:
            copies = [key for key in self.damaged if key.startswith(f"tools/{SUPERVISOR_PREFIX}")]
            faults.append(self.damaged.get(max(copies, default=""), "supervisord is missing"))
        return faults

    def damage(self, name: str) -> list[str]:
        """All that is wrong with the files that the service was deployed with."""
        seen = self.service(name)
        own = [*seen.damage, *seen.release_damage, seen.proof_damage]
        return [*filter(None, own), *self.item_damage(name)]

    @property
    def held_cards(self) -> dict[str, tuple[tuple[int, ...], ...]]:
        return {name: seen.cards for name, seen in self.services.items() if seen.cards}

    @property
    def held_shares(self) -> dict[str, float]:
        return {name: seen.card_share for name, seen in self.services.items()}
