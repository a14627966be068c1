"""The environment that an engine runs in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inferfleet.engines import Engine
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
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

    def location(self, layout: Layout) -> str | None:
        return str(layout.stored("runtimes", self.id)) if self.id else self.path


def wanted_packages(service: Service, engine: Engine) -> tuple[str, ...]:
    if service.runtime.path:
        return ()
    return tuple(service.runtime.conda) or engine.packages(service)


def plan_environment(service: Service, engine: Engine, machine: Mapping[str, Any]) -> Environment:
    """Named by what is asked for, so that a new upstream build never restarts a fleet."""
    packages = wanted_packages(service, engine)
    if not packages:
        return Environment(path=service.runtime.path)
    platform = _CONDA_PLATFORMS.get(machine["arch"])
    if platform is None or not machine["glibc"]:
        raise SettingError(
            f"conda-forge has no packages for {machine['os']} on {machine['arch']}. "
            "Install the engine there and name it in runtime.path.",
            "runtime",
        )
    name = f"{service.engine}-{content_id([sorted(packages), platform])}"
    return Environment(name, packages, platform)
