"""Writes a lock file. What is pinned stays so, and what hosts run is taken before what is newer."""

from collections.abc import Collection, Sequence

import click

from inferfleet.accelerators import ACCELERATORS
from inferfleet.cli.options import warn
from inferfleet.cli.surveys import ask_hosts
from inferfleet.errors import Failure
from inferfleet.fleet import Accelerator, FleetFile, Service
from inferfleet.fleet.lock import (
    DriverPin,
    Lock,
    ModelPin,
    RuntimePin,
    ServicePins,
    Target,
    load_lock,
    lock_path,
)
from inferfleet.fleet.parsing.text import save_text
from inferfleet.fleet.versions import parse_version
from inferfleet.plan.host.drivers import Driver
from inferfleet.plan.host.survey import ObservedService, Survey
from inferfleet.plan.software.companions import delivered
from inferfleet.plan.software.locks import model_request, requests_of, runtime_request, target_of
from inferfleet.plan.software.models import served_model
from inferfleet.plan.validate.checks import check_fleet
from inferfleet.probe.records import Manifest
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.resolve.pins import check_local_conversion, pin_model, pin_runtime, with_shape


def write_lock(
    file: FleetFile, update: bool = False, platforms: Sequence[str] = (), asks_sudo: bool = False
) -> Lock:
    fleet, old = file.fleet, lock_to_replace(file)
    surveys = {} if platforms or not _needs_hosts(file) else _ask_hosts(file, asks_sudo)
    drivers, services = {}, {}
    for name, group in fleet.groups.items():
        seen = [surveys[host] for host in group.hosts if host in surveys]
        kept = None if update else old.drivers.get(name)
        if pin := _pin_driver(group.accelerator, seen, kept):
            drivers[name] = pin
    for name, service in fleet.services.items():
        hosts, had = fleet.hosts_of(name), old.services.get(name, ServicePins())
        seen = [surveys[host] for host in hosts if host in surveys]
        targets = [*map(_target, platforms), *(target_of(one.machine) for one in seen)]
        if len(seen) < len(hosts) and not platforms:
            targets += [pin.target for pin in had.runtimes]
        if name not in old.services:
            had = _before_renaming(service, old, fleet.services)
        running = [one.service(name) for one in seen]
        if update:
            had, running = ServicePins(), []
        with file.at("services", name):
            services[name] = _pin_service(service, targets, had, running)
    lock = Lock(version=1, drivers=drivers, services=services)
    save_lock(file, lock)
    return lock


def lock_to_replace(file: FleetFile) -> Lock:
    """Empty if there is none yet. A fleet file that cannot be locked is refused."""
    check_fleet(file)
    path = lock_path(file)
    if path == file.path:
        raise Failure(f"{path} would be its own lock file. Rename it to end in .yaml.")
    return (path.exists() and load_lock(file)) or Lock(version=1)


def save_lock(file: FleetFile, lock: Lock) -> None:
    path = lock_path(file)
    click.echo(f"Wrote {path}." if save_text(path, lock.text()) else f"{path} is up to date.")


def _before_renaming(service: Service, old: Lock, names: Collection[str]) -> ServicePins:
    """The pins of a service that has left the file, if it asked for the same."""
    asked = (runtime_request(service), model_request(service))
    gone = (pins for name, pins in old.services.items() if name not in names)
    return next((pins for pins in gone if requests_of(pins) == asked), ServicePins())


def _needs_hosts(file: FleetFile) -> bool:
    has_cards = any(group.accelerator.kind != "cpu" for group in file.fleet.groups.values())
    services = file.fleet.services.values()
    return has_cards or any(runtime_request(s) or s.model.where == "hub" for s in services)


def _ask_hosts(file: FleetFile, asks_sudo: bool) -> dict[str, Survey]:
    answers = ask_hosts(file.path, asks_sudo=asks_sudo)
    surveys = {host: some[0] for host, some in answers.surveys.items()}
    accounted_for = {*surveys, *file.fleet.out}
    if silent := [host for host in file.fleet.hosts if host not in accounted_for]:
        warn(f"no answer from {name_hosts(silent)}. inferfleet check tells why.")
    return surveys


def _target(platform: str) -> Target:
    _, major, minor, arch = platform.split("_", 3)
    return Target(arch=arch, glibc=f"{major}.{minor}")


def _pin_driver(
    accelerator: Accelerator, hosts: Sequence[Survey], kept: DriverPin | None
) -> DriverPin | None:
    vendor, asked = ACCELERATORS[accelerator.kind].vendor, accelerator.driver
    if not vendor:
        return None
    running = [one for host in hosts if (one := Driver(vendor, accelerator, host).running)]
    if kept and kept.asked != asked:
        kept = None
    if not asked:
        return DriverPin(version=max(running, key=parse_version)) if running else kept
    if kept and kept.version != asked:
        return kept
    fuller = (version for version in running if version.startswith((f"{asked}.", f"{asked}-")))
    version = max(fuller, key=parse_version, default=asked)
    if "." not in version or (accelerator.kind == "gaudi" and len(parse_version(version)) < 3):
        warn(f"driver {asked} stands for more than one version. Write all of it.")
    return DriverPin(asked=asked, version=version)


def _pin_service(
    service: Service, targets: list[Target], had: ServicePins, running: Sequence[ObservedService]
) -> ServicePins:
    runtimes: list[RuntimePin] = []
    if runtime_request(service):
        if not targets:
            warn("locking for manylinux_2_28_x86_64. For other hosts, pass --platform.")
        known = [*had.runtimes, *(pin for seen in running for pin in seen.pins)]
        # The oldest system first, as what suits that may suit the others too.
        for target in sorted(targets or [Target()], key=lambda one: parse_version(one.glibc)):
            pin = pin_runtime(service, target, [*runtimes, *known])
            if pin not in runtimes:
                runtimes.append(pin)
    manifests, pinned = [seen.manifest for seen in running], {}
    for text, companion in delivered(service).items():
        with companion.blamed():
            if pin_of := _pin_model(companion.service, had.companions.get(text), manifests, text):
                pinned[text] = pin_of
    model = _pin_model(service, had.model, manifests)
    return ServicePins(runtimes=runtimes, model=model, companions=pinned)


def _pin_model(
    service: Service,
    had: ModelPin | None,
    manifests: Sequence[Manifest],
    companion: str | None = None,
) -> ModelPin | None:
    asked = model_request(service)
    if not asked:
        return None
    if had and had.asked == asked and had.commit:
        return had
    pin = pin_model(service, served_model(manifests, asked, companion))
    check_local_conversion(service, pin)
    return pin if companion else with_shape(service, pin)
