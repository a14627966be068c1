"""Whether a lock file still fits its fleet file, and the wheels and models on the controller."""

from functools import partial

from inferfleet.artifacts.local import (
    Report,
    digest_of,
    local_selection,
    local_wheels,
    model_folder,
)
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import FleetFile, Service
from inferfleet.fleet.lock import Lock, ModelPin, RuntimePin, ServicePins, load_lock
from inferfleet.plan.software.companions import delivered
from inferfleet.plan.software.locks import RELOCK, staleness


def fresh_lock(file: FleetFile, report: Report | None = None, hashes: bool = True) -> Lock | None:
    """The fleet's lock, if it has one. Raises Failure if that is stale.

    Without `hashes`, a model on this machine is held against it by names and sizes alone.
    """
    lock = load_lock(file)
    if lock is None:
        if file.fleet.bundle:
            message = f"{file.bundle} holds no bundle. Make one with inferfleet bundle."
            raise Failure(file.document.message(("bundle",), message))
        return None
    if stale := [file.document.message(*warning) for warning in staleness(lock, file.fleet)]:
        raise Failure("\n".join(stale))
    # Files that are not on this machine at all may be in the bundle.
    has_bundle = file.bundle.is_dir()
    check_model = partial(_check_model, has_bundle=has_bundle, report=report, hashes=hashes)
    for name, service in file.fleet.services.items():
        pins = lock.services.get(name, ServicePins())
        with file.at("services", name):
            for pin in pins.runtimes:
                _check_wheels(service, pin, has_bundle)
            check_model(service, pins.model)
            for text, companion in delivered(service).items():
                with companion.blamed():
                    check_model(companion.service, pins.companions.get(text))
    return lock


def changed_wheels(service: Service, pin: RuntimePin) -> list[str]:
    """The wheels on this machine that are not as pinned."""
    here = {(name, digest_of(path)) for name, path in local_wheels(service).items()}
    pinned = {(wheel.name, wheel.sha256) for wheel in pin.wheels if not wheel.url}
    return sorted({name for name, _ in here ^ pinned})


def _check_wheels(service: Service, pin: RuntimePin, has_bundle: bool) -> None:
    try:
        is_here = bool(local_wheels(service))
    except SettingError:
        if has_bundle:
            return
        raise
    if is_here and (changed := changed_wheels(service, pin)):
        message = f"the lock file is stale: {changed[0]} is new, gone or rebuilt. {RELOCK}"
        raise SettingError(message, "runtime", "wheels")


def _check_model(
    service: Service, pin: ModelPin | None, has_bundle: bool, report: Report | None, hashes: bool
) -> None:
    if not pin or pin.commit or (has_bundle and not service.model.is_here):
        return
    paths = {name: model_folder(service) / name for name in local_selection(service).files}
    here = {(n, digest_of(p, report) if hashes else p.stat().st_size) for n, p in paths.items()}
    pinned = {(blob.name, blob.sha256 if hashes else blob.size) for blob in pin.files}
    if changed := sorted(name for name, _ in here ^ pinned):
        message = f"the lock file is stale: {changed[0]} is new, gone or changed. {RELOCK}"
        raise SettingError(message, "model")
