"""Refuses what cannot work: first from the fleet file alone, then from a host's survey."""

import ipaddress
from collections.abc import Iterator, Mapping
from typing import Any

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.engines import ENGINES, Placement
from inferfleet.errors import KeyPath, SettingError, suggest
from inferfleet.fleet import FleetFile, Service
from inferfleet.plan.runtimes import wanted_packages
from inferfleet.plan.survey import Survey
from inferfleet.probe.endpoint import in_use


def check_fleet(file: FleetFile) -> list[str]:
    """Raise Failure for a setting that no host could run, and return the warnings."""
    hardware = {group: hardware_of(file, group, {}) for group in file.fleet.groups}
    warnings = []
    for name, service in file.fleet.services.items():
        with file.at("services", name):
            _check_service(service, hardware[service.group])
        for keys, text in _doubts(service):
            warnings.append(file.document.message(("services", name, *keys), text))
    return warnings


def hardware_of(file: FleetFile, group: str, machine: Mapping[str, Any]) -> Hardware:
    accelerator = file.fleet.groups[group].accelerator
    with file.at("groups", group, "accelerator"):
        _check_choice(accelerator.kind, ACCELERATORS, "kind")
        return ACCELERATORS[accelerator.kind].hardware(accelerator, machine)


def _check_choice(name: str, table: Mapping[str, object], key: str) -> None:
    if name not in table:
        raise SettingError(f'"{name}" is not supported. {suggest(name, table)}', key)


def _check_service(service: Service, hardware: Hardware) -> None:
    _check_choice(service.engine, ENGINES, "engine")
    engine = ENGINES[service.engine]
    if (service.tensor_parallel or 1) > 1 and not hardware.cards:
        raise SettingError(f"{hardware.kind} has no cards to span. Remove it.", "tensor_parallel")
    if service.env.get(engine.key_variable) is not None:
        raise SettingError("set the service's api_key instead.", "env", engine.key_variable)
    wanted_packages(service, engine)
    engine.launch(service, Placement(service.model.location, service.port, hardware))


def _doubts(service: Service) -> Iterator[tuple[KeyPath, str]]:
    if not ipaddress.ip_address(service.bind).is_loopback and not service.api_key:
        yield ("bind",), "anyone who can reach the hosts can use the model. Set api_key."
    for key in ("canary", "wave"):
        if key in service.rollout.model_fields_set:
            yield ("rollout", key), "not applied: all hosts switch at once. Use --limit for waves."
    if "max_slowdown" in service.rollout.model_fields_set and service.rollout.max_slowdown:
        yield ("rollout", "max_slowdown"), "not applied: a slower release is not refused."
    if service.workload.scenario == "server":
        yield ("workload", "scenario"), "not applied: the benchmark runs at a fixed concurrency."


def check_host(name: str, service: Service, host: Survey) -> None:
    """Raise SettingError rather than stop a working server that could not start again."""
    for port in service.ports:
        problem = host.port_problems[port]
        holders = [other for other, seen in host.services.items() if seen.holds(service.bind, port)]
        if problem and not (name in holders and problem == in_use(port)):
            by = f' by service "{holders[0]}"' if holders and name not in holders else ""
            raise SettingError(f"{problem}{by}. Free it, or change port or bind.", "port")
    if service.runtime.path and host.paths[f"{service.runtime.path}/bin"] is None:
        message = f"{service.runtime.path}/bin is not on the host. Name the folder above bin."
        raise SettingError(message, "runtime", "path")
