"""What a service asks for, in the words that a lock file keeps, and whether a lock still fits."""

from collections.abc import Iterator, Mapping
from typing import Any

from inferfleet.engines import ENGINES
from inferfleet.errors import SettingWarning
from inferfleet.fleet import Fleet, Service
from inferfleet.fleet.lock import Lock, RuntimePin, ServicePins, Target
from inferfleet.fleet.versions import parse_version
from inferfleet.plan.software.companions import delivered
from inferfleet.plan.software.models import hub_request
from inferfleet.plan.software.runtimes import wanted_packages

RELOCK = "Run inferfleet lock."


def runtime_request(service: Service) -> str | None:
    """None for a runtime that is the hosts' own."""
    runtime = service.runtime
    parts = {
        "conda": wanted_packages(service, ENGINES[service.engine]),
        "packages": runtime.packages,
        "wheels": [source.written for source in runtime.wheels],
        "indexes": runtime.indexes,
        "no_deps": ["all"] if runtime.no_deps is True else runtime.no_deps or [],
        "python": [runtime.python] if runtime.python else [],
        "image": [str(runtime.image)] if runtime.image else [],
    }
    if runtime.image and runtime.image.is_on_hosts and not runtime.has_wheels:
        return None
    return "; ".join(f"{key} {', '.join(words)}" for key, words in parts.items() if words) or None


def model_request(service: Service) -> str | None:
    """None for a model on the hosts."""
    source, engine = service.model, ENGINES[service.engine]
    if source.where == "controller":
        # Not its whole path, which differs from one controller to the next.
        parts = [f"./{source.name}", engine.model_format, service.quantization]
        return " ".join(filter(None, parts))
    return hub_request(service, engine) if source.where == "hub" else None


def target_of(machine: Mapping[str, Any]) -> Target:
    python = ".".join(machine["python"].split(".")[:2])
    glibc = ".".join((machine["glibc"] or "0.0").split(".")[:2])
    return Target(arch=machine["arch"], glibc=glibc, python=python)


def suits(pin: RuntimePin, target: Target, service: Service) -> bool:
    if pin.target.arch != target.arch or pin.asked != runtime_request(service):
        return False
    if service.runtime.image:
        return True
    has_python = bool(pin.conda) or target.python in (pin.python, None)
    return has_python and parse_version(pin.target.glibc) <= parse_version(target.glibc)


def staleness(lock: Lock, fleet: Fleet) -> Iterator[SettingWarning]:
    """Each setting that has changed since the lock was written."""
    for name, group in fleet.groups.items():
        pin = lock.drivers.get(name)
        if (had := pin.asked if pin else None) != group.accelerator.driver:
            yield ("groups", name, "accelerator", "driver"), _stale(had)
    for name, service in fleet.services.items():
        pins = lock.services.get(name, ServicePins())
        runtime, model = requests_of(pins)
        if runtime != runtime_request(service):
            yield ("services", name, "runtime"), _stale(runtime)
        if model != model_request(service):
            yield ("services", name, "model"), _stale(model)
        # A lock that has none may be older than they are, and still holds.
        if pins.companions:
            for text, one in delivered(service).items():
                had = pins.companions[text].asked if text in pins.companions else None
                if had != model_request(one.service):
                    yield ("services", name, "args", one.flag), _stale(had)


def unpinned(lock: Lock, fleet: Fleet) -> Iterator[SettingWarning]:
    for name, service in fleet.services.items():
        if not lock.services.get(name, ServicePins()).companions:
            for text, one in delivered(service).items():
                message = f"the lock file does not pin {text}. {RELOCK}"
                yield ("services", name, "args", one.flag), message


def requests_of(pins: ServicePins) -> tuple[str | None, str | None]:
    """The runtime and the model that they were written for."""
    runtime = pins.runtimes[0].asked if pins.runtimes else None
    return runtime, pins.model.asked if pins.model else None


def _stale(had: str | None) -> str:
    was = f'was written for "{had}"' if had else "does not have this"
    return f"the lock file is stale: it {was}. {RELOCK}"
