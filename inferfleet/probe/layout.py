"""Where everything lives on a host."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from inferfleet.probe.files import (
    digest_of,
    finished_items,
    read_exports,
    read_json,
    read_manifest,
    read_text,
)
from inferfleet.probe.records import Manifest, Proof

ACCOUNT = "inferfleet"
SYSTEM_ROOT = Path("/opt/inferfleet")
STORES = ("runtimes", "models", "tools", "packages")
# In each item that we made. It names the service that asked for the item, and lists its files.
MARKER = ".from-inferfleet"
# In an item whose files have failed their hashes. It names them, until they are repaired.
DAMAGED = ".damaged"
SUPERVISOR_PREFIX = "supervisor-"
CACHES = "caches"
CONTAINER_SCRIPT = "container.sh"
IMAGE_NAME = "localhost/inferfleet"
BATCH_SUFFIX = ".batch"
TUNE_SUFFIX = ".tune"
# In place of a service's name, in the mark of a host that is drained.
WHOLE_HOST = "*"

# A managed driver's settings.
DRIVER_HEADER = "# Written by inferfleet, for the accelerators' driver.\n"
MODULES_FILE = "/etc/modules-load.d/inferfleet.conf"
BLACKLIST_FILE = "/etc/modprobe.d/inferfleet.conf"
SYSCTL_FILE = "/etc/sysctl.d/90-inferfleet.conf"
DOCKER_FILE = "/etc/docker/daemon.json"
UNIT_FOLDER = Path("/etc/systemd/system")
# A service's checkpoints: as it was before the rollout under way, and before the last whole one.
OPEN, LAST = "open", "last"
# With a release's id, names a checkpoint from before those, which rollout.keep asks for.
OLDER = "older-"
# Beside them, names the last rollout that has succeeded.
ENDED = "ended.json"


@dataclass(frozen=True)
class Layout:
    root: Path = SYSTEM_ROOT
    supervisor: str = "systemd"

    @classmethod
    def detect(cls) -> Layout:
        has_systemd = os.geteuid() == 0 and os.path.isdir("/run/systemd/system")
        if has_systemd and os.environ.get("INFERFLEET_SUPERVISOR") != "supervisord":
            return cls()
        data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        # Processes are recognised by this path, so it must have one spelling.
        return cls(Path(os.path.realpath(data), "inferfleet"), "supervisord")

    @property
    def home(self) -> Path:
        return self.root / "home"

    @property
    def lock_file(self) -> Path:
        return self.root / "lock"

    @property
    def history_file(self) -> Path:
        return self.root / "history.jsonl"

    @property
    def maintenance_file(self) -> Path:
        return self.root / "maintenance.json"

    @property
    def watchdog(self) -> Path:
        """The watchdog's code and, without systemd, its log."""
        return self.root / "watchdog"

    def stored(self, store: str, item: str) -> Path:
        """An item of a shared store."""
        return self.root / store / item

    def service(self, name: str) -> ServiceFolder:
        return ServiceFolder(self, name)

    def services(self) -> list[ServiceFolder]:
        return [self.service(name) for name in finished_items(self.root / "services")]

    def gateway(self, name: str) -> GatewayFolder:
        return GatewayFolder(self.root / "gateways" / name)

    def gateways(self) -> list[GatewayFolder]:
        return [self.gateway(name) for name in finished_items(self.root / "gateways")]


@dataclass(frozen=True)
class GatewayFolder:
    path: Path

    @property
    def unit(self) -> str:
        return f"inferfleet-{self.path.name}.gateway.service"

    @property
    def unit_file(self) -> Path:
        return UNIT_FOLDER / self.unit

    @property
    def config_file(self) -> Path:
        return self.path / "haproxy.cfg"

    @property
    def record_file(self) -> Path:
        return self.path / "gateway.json"

    @property
    def keys_file(self) -> Path:
        return self.path / "keys.map"

    @property
    def lua_file(self) -> Path:
        return self.path / "body.lua"

    @property
    def address_unit(self) -> str:
        return f"inferfleet-{self.path.name}.address.service"

    @property
    def address_unit_file(self) -> Path:
        return UNIT_FOLDER / self.address_unit

    @property
    def keepalived_file(self) -> Path:
        return self.path / "keepalived.conf"

    @property
    def check_file(self) -> Path:
        """The program by which keepalived judges this host."""
        return self.path / "can-serve"

    @property
    def address_files(self) -> tuple[Path, ...]:
        return self.keepalived_file, self.check_file, self.address_unit_file

    @property
    def sockets(self) -> Path:
        return Path("/run", self.unit.removesuffix(".service"))

    def certificate(self, digest: str) -> Path:
        return self.path / f"tls-{digest}.pem"

    def keys(self) -> dict[str, str]:
        """Each API key that it knows, by its digest. One that is cut short is not known."""
        lines = (line.partition(" ") for line in read_text(self.keys_file).splitlines())
        return {digest: key for digest, _, key in lines if digest == digest_of(key)}


@dataclass(frozen=True)
class ServiceFolder:
    layout: Layout
    name: str

    @property
    def path(self) -> Path:
        return self.layout.root / "services" / self.name

    @property
    def current(self) -> Path:
        return self.path / "current"

    @property
    def previous(self) -> Path:
        return self.path / "previous"

    @property
    def job(self) -> Path:
        return self.path / "job"

    @property
    def secrets_file(self) -> Path:
        return self.path / "secrets.env"

    @property
    def state_file(self) -> Path:
        return self.path / "state.json"

    @property
    def gateway_file(self) -> Path:
        """Holds the addresses from which its gateway may connect."""
        return self.path / "gateway-addresses"

    @property
    def watchdog_file(self) -> Path:
        """Holds its settings for the watchdog."""
        return self.path / "watchdog.json"

    @property
    def verdicts(self) -> Path:
        return self.path / "verdicts"

    @property
    def peers_file(self) -> Path:
        """Holds the processes of the other ranks that its own process has joined."""
        return self.path / "peers.json"

    @property
    def incidents(self) -> Path:
        """The evidence that the watchdog has saved."""
        return self.path / "incidents"

    @property
    def enabled_file(self) -> Path:
        """Without systemd, this says that the service is to start at boot."""
        return self.path / "enabled"

    @property
    def unit_file(self) -> Path:
        return UNIT_FOLDER / self.unit("")

    def unit(self, replica: int | str) -> str:
        return f"inferfleet-{self.name}@{replica}.service"

    def firewall_table(self, replica: int | str) -> str:
        return f"inferfleet-{self.name}-{replica}"

    def release(self, release: str) -> Path:
        return self.path / "releases" / release

    def staged(self, release: str) -> Path:
        """Where another copy of the current release waits for the switch."""
        return self.path / "staged" / release

    def checkpoint(self, which: str) -> Path:
        return self.path / "checkpoints" / which

    def older_checkpoints(self) -> list[str]:
        return [
            name for name in finished_items(self.path / "checkpoints") if name.startswith(OLDER)
        ]

    def proof(self, key: str) -> Path:
        return self.path / "proofs" / key

    @property
    def bench(self) -> Path:
        """What the latest `bench` has measured."""
        return self.path / "bench"

    @property
    def failed(self) -> Path:
        """The evidence of the latest release that failed a gate."""
        return self.path / "failed"

    def work(self, replica: int) -> Path:
        return self.path / "work" / str(replica)

    def supervisord(self, replica: int) -> Path:
        return self.path / "supervisord" / str(replica)

    def manifest(self) -> Manifest:
        """The current release's description of itself, or else the state's copy of that."""
        return read_manifest(self.current) or self.state().get("manifest", {})

    def state(self) -> dict[str, Any]:
        return read_json(self.state_file)

    def current_proof(self) -> Proof:
        return self.read_proof(self.state().get("proof"))

    def read_proof(self, key: str | None) -> Proof:
        return cast(Proof, read_json(self.proof(key) / "proof.json") if key else {})

    def replicas(self) -> range:
        """From the first of three records that is whole, so that no damage hides an engine."""
        count = self.state().get("replicas") or len(self.manifest().get("ports", ()))
        return range(count or len(finished_items(self.path / "work")))

    def secrets(self) -> dict[str, str]:
        return read_exports(self.secrets_file)

    def saved_secrets(self, which: str) -> dict[str, str]:
        return read_exports(self.checkpoint(which) / self.secrets_file.name)


def image_tag(item: str) -> str:
    """Under this name Podman or Docker holds an image for us."""
    return f"{IMAGE_NAME}:{item}"
