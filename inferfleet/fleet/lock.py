"""The lock file, which pins what a fleet file leaves open. See docs/reference/locking.md."""

from pathlib import Path, PurePosixPath
from typing import Annotated

import yaml
from pydantic import AfterValidator, Field

from inferfleet.errors import Failure
from inferfleet.fleet.load import FleetFile, validated
from inferfleet.fleet.parsing.document import read_document
from inferfleet.fleet.schema.groups import DriverVersion
from inferfleet.fleet.schema.sources import Url
from inferfleet.fleet.schema.values import FormatVersion, Json, Section, Text, matching

MAX_BYTES = 4 << 20
MAX_VALUES = 500_000

_HEADER = "# Written by `inferfleet lock`. Keep it in git beside the fleet file; do not edit it.\n"
_AGAIN = "Restore it from git, or delete it and run inferfleet lock."


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f'"{name}" leads out of its folder.')
    return name


Sha256 = Annotated[str, matching("[0-9a-f]{64}", "A SHA-256 has 64 hexadecimal digits.")]
Numbered = Annotated[str, matching(r"\d{1,3}\.\d{1,3}", "Write two numbers, as in 3.10.")]


class Blob(Section):
    """A file, known by its content."""

    name: Annotated[Text, AfterValidator(_inside)]
    size: Annotated[int, Field(ge=0)]
    sha256: Sha256
    # None for a file on the controller, and for a model's, whose URL follows from its commit.
    url: Url | None = None

    @property
    def shelf(self) -> PurePosixPath:
        """Its place in a bundle or the cache. Installers read a package's name off its file."""
        return PurePosixPath(self.sha256, PurePosixPath(self.name).name)


class Target(Section):
    """The kind of host that a runtime is for."""

    arch: Annotated[str, matching(r"\w+", "Write a machine's name, such as x86_64.")] = "x86_64"
    glibc: Numbered = "2.28"
    # The host's own Python, where that is known.
    python: Numbered | None = None


class ImagePin(Section):
    digest: Annotated[str, matching("sha256:[0-9a-f]{64}", "Write sha256: and 64 digits.")]
    config: Blob
    layers: list[Blob] = []
    # The CUDA release that the image says it holds.
    cuda: Numbered | None = None


class RuntimePin(Section):
    # The fleet file's words, by which a stale pin is known.
    asked: Text
    target: Target
    # The Python that the wheels are for.
    python: Numbered | None = None
    image: ImagePin | None = None
    conda: list[Blob] = []
    # In the order of installation: first what they need, then those that the fleet file names.
    dependencies: list[Blob] = []
    wheels: list[Blob] = []

    @property
    def all_wheels(self) -> list[Blob]:
        return [*self.dependencies, *self.wheels]


class ModelPin(Section):
    asked: Text
    commit: Annotated[str, matching(r"\w+", "Write a commit's hash.")] | None = None
    entry: str = ""
    convert: Text | None = None
    shape: dict[str, Json] | None = None
    files: Annotated[list[Blob], Field(min_length=1)]


class ServicePins(Section):
    # One for each kind of host in the service's group.
    runtimes: list[RuntimePin] = []
    model: ModelPin | None = None
    # Draft models, adapters and templates, by the words that name them in `args`.
    companions: dict[str, ModelPin] = {}


class DriverPin(Section):
    # None for a driver that the fleet file leaves to the site.
    asked: DriverVersion | None = None
    version: DriverVersion


class Lock(Section):
    version: FormatVersion
    drivers: dict[str, DriverPin] = {}
    services: dict[str, ServicePins] = {}

    def text(self) -> str:
        data = self.model_dump(mode="json", exclude_defaults=True)
        return _HEADER + yaml.safe_dump(data, sort_keys=False, width=1000, allow_unicode=True)


def lock_path(file: FleetFile) -> Path:
    return file.path.with_suffix(".lock")


def lock_notes(file: FleetFile) -> list[str]:
    """A forgotten bundle must not decide unseen what a fleet runs."""
    copy = file.bundle / "fleet.lock"
    if copy.exists() and not lock_path(file).exists():
        return [f"{lock_path(file)} is not here, so its copy {copy} is used."]
    return []


def load_lock(file: FleetFile) -> Lock | None:
    """The lock file beside the fleet file or, failing that, the copy in its bundle."""
    path = lock_path(file) if lock_path(file).exists() else file.bundle / "fleet.lock"
    return read_lock(path) if path.exists() else None


def read_lock(path: Path) -> Lock:
    try:
        document = read_document(path, "lock file", MAX_BYTES, MAX_VALUES)
        if document.warnings:
            raise Failure(document.warnings[0])
        return validated(Lock, document, document.data)
    except Failure as failure:
        raise Failure(f"{failure}\nThe lock file is damaged. {_AGAIN}") from None
