"""Whether a lock file still fits its fleet file, and the wheels and models on the controller."""

from functools import partial

from inferfleet.artifacts.local import (
    Report,
    blob_of,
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
    for name, service in file.fleet.services.items():
        with file.at("services", name):
            _check_local_files(
                file, service, lock.services.get(name, ServicePins()), report, hashes
            )
    return lock


def changed_wheels(service: Service, pin: RuntimePin) -> list[str]:
    """The wheels on this machine that are not as pinned."""
    here = {(path.name, blob_of(path).sha256) for path in local_wheels(service).values()}
    pinned = {(wheel.name, wheel.sha256) for wheel in pin.wheels if not wheel.url}
    return sorted({name for name, _ in here ^ pinned})


def _check_local_files(
    file: FleetFile, service: Service, pins: ServicePins, report: Report | None, hashes: bool
) -> None:
    """Those that are not on this machine at all may be in the bundle."""
    has_bundle = file.bundle.is_dir()
    for pin in pins.runtimes:
        changed = changed_wheels(service, pin) if _has_wheels(service, has_bundle) else []
        if changed:
            message = f"the lock file is stale: {changed[0]} is new, gone or rebuilt. {RELOCK}"
            raise SettingError(message, "runtime", "wheels")
    check = partial(_check_model, has_bundle=has_bundle, report=report, hashes=hashes)
    check(service, pins.model)
    for text, companion in delivered(service).items():
        with companion.blamed():
            check(companion.service, pins.companions.get(text))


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


def _has_wheels(service: Service, has_bundle: bool) -> bool:
    try:
        return bool(local_wheels(service))
    except SettingError:
        if has_bundle:
            return False
        raise
