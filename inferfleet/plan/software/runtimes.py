"""The environment that an engine runs in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from inferfleet.engines import Engine, Installed
from inferfleet.errors import SettingError, one_of
from inferfleet.fleet import Service
from inferfleet.fleet.lock import Blob, RuntimePin
from inferfleet.fleet.versions import agree, parse_version
from inferfleet.plan.ids import content_id
from inferfleet.plan.software.wheels import read_name
from inferfleet.probe.layout import Layout

_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}


@dataclass(frozen=True)
class Environment:
    """Packages to install under `id`, or a `path` already on the host, or the bare host.

    Either of the first and the last may lie inside an `image`.
    """

    id: str | None = None
    packages: tuple[str, ...] = ()
    platform: str | None = None
    path: str | None = None
    installed: Installed | None = None
    # Another runtime, that holds the Python for this one's wheels.
    base: str | None = None
    image: str | None = None
    pin: RuntimePin | None = field(default=None, repr=False)
    # The CUDA release of an engine that comes from an image, where that is known.
    cuda: str | None = None

    def identity(self) -> dict[str, Any]:
        """For names that are made from it. Empty later keys are left out, so as to change none."""
        fields = asdict(replace(self, pin=None, cuda=None))
        return {k: v for k, v in fields.items() if v or k not in ("base", "image", "pin", "cuda")}

    def location(self, layout: Layout) -> str | None:
        return str(layout.stored("runtimes", self.id)) if self.id else self.path


def wanted_packages(service: Service, engine: Engine) -> tuple[str, ...]:
    """Those from conda-forge."""
    if service.runtime.path or service.runtime.has_wheels or service.runtime.image:
        return ()
    if service.runtime.conda and engine.version_query:
        message = f"{service.engine} does not come from conda-forge. Use wheels, image or path."
        raise SettingError(message, "runtime", "conda")
    return tuple(service.runtime.conda) or engine.packages(service)


def plan_environment(
    service: Service,
    engine: Engine,
    machine: Mapping[str, Any],
    version_reply: Mapping[str, Any] | None = None,
    pin: RuntimePin | None = None,
) -> Environment:
    """Named by its pin or, without one, by what is asked for, which no upstream build changes."""
    if service.runtime.has_wheels or service.runtime.image:
        return _built_environment(service, engine, machine, pin)
    packages = wanted_packages(service, engine)
    if not packages:
        installed = _installed(service, engine, version_reply) if version_reply else None
        return Environment(path=service.runtime.path, installed=installed)
    platform = conda_platform(machine["arch"], machine["glibc"])
    content = _content(pin.conda) if pin else [sorted(packages), platform]
    return Environment(f"{service.engine}-{content_id(content)}", packages, platform, pin=pin)


def conda_platform(arch: str, glibc: str | None) -> str:
    if arch not in _CONDA_PLATFORMS or not any(parse_version(glibc or "")):
        raise SettingError(
            f"conda-forge has no packages for {arch}, or for a host without glibc. "
            "Install the engine there and name it in runtime.path.",
            "runtime",
        )
    return _CONDA_PLATFORMS[arch]


def _content(blobs: Sequence[Blob]) -> list[list[str]]:
    return [[blob.name, blob.sha256] for blob in blobs]


def _built_environment(
    service: Service, engine: Engine, machine: Mapping[str, Any], pin: RuntimePin | None
) -> Environment:
    runtime, image = service.runtime, _image_id(service, machine, pin)
    if runtime.has_wheels and not engine.wheels and service.engine != "command":
        message = f"{service.engine} is not a Python package. Use image or path."
        raise SettingError(message, "runtime", "packages" if runtime.packages else "wheels")
    installed = _in_wheels(service, engine, pin) if pin else None
    # An engine from wheels brings its own CUDA, whatever the image beneath it holds.
    cuda = None if installed or (runtime.has_wheels and not pin) else _image_cuda(service, pin)
    if not installed and engine.version_query and (version := named_version(service, engine)):
        installed = Installed(version, None if image else _site(runtime.python or "3.10"))
    if not installed and engine.version_query and image and (pin or not runtime.has_wheels):
        message = f"the image's tag does not tell which {service.engine} it holds. Add version."
        raise SettingError(message, "runtime")
    if not runtime.has_wheels:
        return Environment(installed=installed, image=image, pin=pin, cuda=cuda)
    if not pin:
        return Environment(f"{service.engine}-ID", installed=installed, image=image)
    base = f"python-{content_id(_content(pin.conda))}" if pin.conda else None
    name = f"{service.engine}-{content_id([_content(pin.all_wheels), pin.python, base, image])}"
    return Environment(name, installed=installed, base=base, image=image, pin=pin, cuda=cuda)


def _image_cuda(service: Service, pin: RuntimePin | None) -> str | None:
    """As the image says or, failing that, its tag: v0.22.0-cu129, 2.4.0-cuda12.6."""
    tag = service.runtime.image and service.runtime.image.tag
    named = re.search(r"(?<![a-z])cu(?:da)?-?(1\d)\.?(\d)", tag or "")
    return (pin and pin.image and pin.image.cuda) or (".".join(named.groups()) if named else None)


def _image_id(service: Service, machine: Mapping[str, Any], pin: RuntimePin | None) -> str | None:
    image = service.runtime.image
    if not image:
        return None
    if pin and pin.image:
        return f"image-{pin.image.config.sha256[:12]}"
    if "images" not in machine:
        return "image-ID"
    if not (found := machine["images"].get(str(image))):
        message = f"the host has no image {image}. Build it there, or name one in a registry."
        raise SettingError(message, "runtime", "image")
    return f"image-{found[:12]}"


def _site(python: str | None) -> str:
    return f"lib/python{python}/site-packages"


def _in_wheels(service: Service, engine: Engine, pin: RuntimePin) -> Installed | None:
    if not engine.wheels or not pin.all_wheels:
        return None
    versions = dict(read_name(wheel.name)[:2] for wheel in pin.all_wheels)
    name = next((name for name in engine.wheels.names if name in versions), None)
    lacking = [need for need in engine.wheels.names.get(name or "", ()) if need not in versions]
    # An image may hold the rest.
    if (lacking or not name) and not service.runtime.image:
        what = " and ".join(lacking) or one_of(engine.wheels.names)
        raise SettingError(f"it lacks {what}. Add that to packages or wheels.", "runtime")
    if not name:
        return None
    found = _installed(service, engine, {"status": 0, "output": versions[name]}, "its wheels hold")
    return replace(found, site=None if lacking else _site(pin.python))


def named_version(service: Service, engine: Engine) -> str | None:
    """As far as the fleet file's own words tell."""
    runtime = service.runtime
    names = engine.wheels.names if engine.wheels else ()
    exact = (re.fullmatch(r"([\w.-]+)(?:\[.*\])?==(\d[\w.+]*\d)", one) for one in runtime.packages)
    versions = [match[2] for match in exact if match and match[1].replace("_", "-") in names]
    if runtime.image and not runtime.has_wheels:
        versions = re.findall(r"(?:^|(?<=-))v?(\d+\.\d+\.\d+)", runtime.image.tag or "")[:1]
    return runtime.version or next(iter(versions), None)


def check_trial(service: Service, engine: Engine, environment: Environment, output: str) -> None:
    """An image's tag is only a claim. `output` is that of the engine's version query in it."""
    if environment.image and environment.installed and engine.version_query:
        claimed = service.runtime.model_copy(update={"version": environment.installed.version})
        line = next((line for line in output.splitlines() if re.search(r"\d\.\d", line)), "")
        reply = {"status": 0, "output": line}
        _installed(service.model_copy(update={"runtime": claimed}), engine, reply, "the image has")


def _installed(
    service: Service, engine: Engine, reply: Mapping[str, Any], holder: str = "the host has"
) -> Installed:
    """`reply` is the outcome of the engine's version query."""
    first, _, rest = str(reply["output"]).partition("\n")
    found, stated = first.rpartition(" ")[2], service.runtime.version
    if reply["status"] != 0 or not parse_version(found):
        said = (reply["output"].strip().splitlines() or ["no version came back"])[-1][:300]
        raise SettingError(
            f"the host has no {service.engine} that the engine's account can run ({said}). "
            "Name its wheels or its image, or its folder in runtime.path.",
            "runtime",
        )
    if not engine.reports_exact_version:
        found = found.partition("-")[0]
    # A build from a branch may call itself anything, so there the fleet file decides.
    is_release = engine.reports_exact_version and not re.search("dev|rc", found)
    if stated and not agree(stated, found if is_release else found.partition(".")[0]):
        advice = "Write that in runtime.version, or leave it out."
        raise SettingError(f"{holder} {service.engine} {found}. {advice}", "runtime", "version")
    if stated and not (engine.reports_exact_version and agree(stated, found)):
        found = stated
    return Installed(found, rest.partition("\n")[0] or None)
