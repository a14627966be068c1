"""The environment that an engine runs in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferfleet.engines import Engine, Installed
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.fleet.versions import agree, parse_version
from inferfleet.plan.ids import content_id
from inferfleet.probe.layout import Layout

_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}


@dataclass(frozen=True)
class Environment:
    """Packages to install under `id`, or a `path` already on the host, or the bare host."""

    id: str | None = None
    packages: tuple[str, ...] = ()
    platform: str | None = None
    path: str | None = None
    installed: Installed | None = None

    def location(self, layout: Layout) -> str | None:
        return str(layout.stored("runtimes", self.id)) if self.id else self.path


def wanted_packages(service: Service, engine: Engine) -> tuple[str, ...]:
    if service.runtime.path:
        return ()
    if service.runtime.conda and engine.version_query:
        message = f"inferfleet does not install {service.engine}. Name its folder in runtime.path."
        raise SettingError(message, "runtime", "conda")
    return tuple(service.runtime.conda) or engine.packages(service)


def plan_environment(
    service: Service,
    engine: Engine,
    machine: Mapping[str, Any],
    version_reply: Mapping[str, Any] | None = None,
) -> Environment:
    """Named by what is asked for, so that a new upstream build never restarts a fleet."""
    packages = wanted_packages(service, engine)
    if not packages:
        installed = _installed(service, engine, version_reply) if version_reply else None
        return Environment(path=service.runtime.path, installed=installed)
    platform = _CONDA_PLATFORMS.get(machine["arch"])
    if platform is None or not machine["glibc"]:
        raise SettingError(
            f"conda-forge has no packages for {machine['os']} on {machine['arch']}. "
            "Install the engine there and name it in runtime.path.",
            "runtime",
        )
    name = f"{service.engine}-{content_id([sorted(packages), platform])}"
    return Environment(name, packages, platform)


def _installed(service: Service, engine: Engine, reply: Mapping[str, Any]) -> Installed:
    """`reply` is the outcome of the engine's version query."""
    first, _, rest = str(reply["output"]).partition("\n")
    found, stated = first.rpartition(" ")[2], service.runtime.version
    if reply["status"] != 0 or not parse_version(found):
        said = (reply["output"].strip().splitlines() or ["no version came back"])[-1][:300]
        raise SettingError(
            f"the host has no {service.engine} that the engine's account can run ({said}). "
            "Install it there, and name its folder in runtime.path.",
            "runtime",
        )
    if not engine.reports_exact_version:
        found = found.partition("-")[0]
    # A build from a branch may call itself anything, so there the fleet file decides.
    is_release = engine.reports_exact_version and not re.search("dev|rc", found)
    if stated and not agree(stated, found if is_release else found.partition(".")[0]):
        message = f"the host has {service.engine} {found}. Write that here, or leave this key out."
        raise SettingError(message, "runtime", "version")
    if stated and not (engine.reports_exact_version and agree(stated, found)):
        found = stated
    return Installed(found, rest.partition("\n")[0] or None)
