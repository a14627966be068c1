"""Where everything lives on a host."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from inferfleet.probe.errors import Failure
from inferfleet.probe.masking import parse_exports
from inferfleet.probe.records import Manifest, Proof

ACCOUNT = "inferfleet"
SYSTEM_ROOT = Path("/opt/inferfleet")
STORES = ("runtimes", "models", "tools", "packages")
# In each item that we made. It names the service that asked for the item, and lists its files.
MARKER = ".from-inferfleet"
# In an item whose files have failed their hashes. It names them, until they are repaired.
DAMAGED = ".damaged"
# The newest `format` of a host's files that this version reads.
FORMAT = 1
SUPERVISOR_PREFIX = "supervisor-"
CACHES = "caches"
CONTAINER_SCRIPT = "container.sh"
IMAGE_NAME = "localhost/inferfleet"
BATCH_SUFFIX = ".batch"
TUNE_SUFFIX = ".tune"
# A managed driver's settings.
DRIVER_HEADER = "# Written by inferfleet, for the accelerators' driver.\n"
MODULES_FILE = "/etc/modules-load.d/inferfleet.conf"
BLACKLIST_FILE = "/etc/modprobe.d/inferfleet.conf"
SYSCTL_FILE = "/etc/sysctl.d/90-inferfleet.conf"
DOCKER_FILE = "/etc/docker/daemon.json"
UNIT_FOLDER = Path("/etc/systemd/system")
# A service's checkpoints: as it was before the rollout under way, and before the last whole one.
OPEN, LAST = "open", "last"
# Beside them, names the last rollout that has succeeded.
ENDED = "ended.json"

# Also where damage has left a file in place of a folder, or the reverse.
NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_NONE = type(None)
# A file of one of these names is damaged unless these keys have values of these types.
_REQUIRED: dict[str, dict[str, Any]] = {
    "state.json": {"replicas": (int, _NONE), "started": (float, int, _NONE), "proof": (str, _NONE)},
    "release.json": {"bind": str, "ports": list, "key_variable": str},
    "proof.json": {"key": str, "release": str},
    "checkpoint.json": {"state": dict},
}


class NewerFormat(Failure):
    """A file that a later version of inferfleet has written."""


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


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def exports(variables: Mapping[str, str]) -> str:
    pairs = sorted(variables.items())
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in pairs)


def read_exports(path: Path) -> dict[str, str]:
    return parse_exports(read_text(path))


def finished_items(folder: Path) -> list[str]:
    """The names in `folder`, less those still being written, which start with a dot."""
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(name for name in names if not name.startswith("."))


def image_tag(item: str) -> str:
    """Under this name Podman or Docker holds an image for us."""
    return f"{IMAGE_NAME}:{item}"


def listens(manifest: Manifest) -> bool:
    """A batch has no API. A trial of `tune` is run like one, but has."""
    return bool(manifest.get("trial") or not manifest.get("batch"))


def items_of(manifest: Manifest) -> list[tuple[str, str]]:
    """What a release needs from the stores, and from the container engine's store of "images"."""
    runtime, model = manifest.get("runtime", {}), manifest.get("model", {})
    items = [
        ("images", runtime.get("image")),
        ("runtimes", runtime.get("base")),
        ("runtimes", runtime.get("id")),
        ("models", None if model.get("folder") else model.get("id")),
        *(("models", companion["id"]) for companion in manifest.get("companions", {}).values()),
    ]
    return [(store, item) for store, item in items if item]


def item_paths(manifest: Manifest) -> list[str]:
    """Each as STORE/ITEM."""
    return [f"{store}/{item}" for store, item in items_of(manifest)]


def draft_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.part")


def link_name(link: Path) -> str | None:
    return Path(os.readlink(link)).name if link.is_symlink() else None


def read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="replace")
    except (*NO_SUCH_FILE, ProcessLookupError):
        return ""


def read_manifest(release: Path) -> Manifest:
    return cast(Manifest, read_json(release / "release.json"))


def read_json(path: Path) -> dict[str, Any]:
    """Empty when the file is missing or damaged, which makes the next deploy write it again.

    A file of a newer format is refused, so that nothing takes it for damaged and replaces it.
    """
    try:
        data = dict(json.loads(read_text(path)))
    except (ValueError, TypeError):
        return {}
    if isinstance(found := data.get("format"), int) and found > FORMAT:
        raise NewerFormat(
            f"{path} has format {found}, and this inferfleet reads only format {FORMAT}. "
            "A newer version wrote it, so upgrade inferfleet."
        )
    required = _REQUIRED.get(path.name, {}).items()
    return data if all(isinstance(data.get(key), kind) for key, kind in required) else {}
