"""Holds a run to its lock file."""

from inferfleet.artifacts.local import local_wheels
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Accelerator, FleetFile, Service
from inferfleet.fleet.lock import Lock, RuntimePin, ServicePins, load_lock, lock_notes
from inferfleet.plan.locks import RELOCK, runtime_request, staleness, suits, target_of
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.steps.pinning import changed_wheels, pin_model, pin_runtime, still_holding
from inferfleet.steps.run import HostPlan, Run


def fresh_lock(file: FleetFile) -> Lock | None:
    """The fleet's lock, if it has one. Raises Failure if that is stale."""
    lock = load_lock(file)
    if lock is None:
        if file.fleet.bundle:
            message = f"{file.bundle} holds no bundle. Make one with inferfleet bundle."
            raise Failure(file.document.message(("bundle",), message))
        return None
    if stale := [file.document.message(*doubt) for doubt in staleness(lock, file.fleet)]:
        raise Failure("\n".join(stale))
    for name, service in file.fleet.services.items():
        with file.at("services", name):
            _check_local_files(file, service, lock.services.get(name, ServicePins()))
    return lock


def _check_local_files(file: FleetFile, service: Service, pins: ServicePins) -> None:
    """Those that are not on this machine at all may be in the bundle."""
    has_bundle = file.bundle.is_dir()
    for pin in pins.runtimes:
        changed = changed_wheels(service, pin) if _has_wheels(service, has_bundle) else []
        if changed:
            message = f"the lock file is stale: {changed[0]} is new, gone or rebuilt. {RELOCK}"
            raise SettingError(message, "runtime", "wheels")
    if not pins.model or pins.model.commit or (has_bundle and not service.model.is_here):
        return
    if changed := sorted(blob.name for blob in {*pin_model(service).files} ^ {*pins.model.files}):
        message = f"the lock file is stale: {changed[0]} is new, gone or changed. {RELOCK}"
        raise SettingError(message, "model")


def _has_wheels(service: Service, has_bundle: bool) -> bool:
    try:
        return bool(local_wheels(service))
    except SettingError:
        if has_bundle:
            return False
        raise


def lock_of(run: Run) -> Lock | None:
    def read() -> Lock | None:
        run.warn(lock_notes(run.file))
        return fresh_lock(run.file)

    return run.once("lock file", read)


def locked_pins(run: Run, name: str) -> ServicePins | None:
    lock = lock_of(run)
    return lock.services.get(name, ServicePins()) if lock else None


def accelerator_of(plan: HostPlan) -> Accelerator:
    """As the fleet file has it, with the lock's version of a managed driver."""
    accelerator, lock = plan.run.file.fleet.groups[plan.group].accelerator, lock_of(plan.run)
    if not (lock and accelerator.driver):
        return accelerator
    return accelerator.model_copy(update={"driver": lock.drivers[plan.group].version})


def runtime_pin(plan: HostPlan, name: str) -> RuntimePin | None:
    """From the lock; else what the fleet already runs; else resolved now."""
    run, service = plan.run, plan.services[name]
    if not runtime_request(service):
        return None
    target = target_of(plan.seen.machine)
    if pins := locked_pins(run, name):
        if pin := next((pin for pin in pins.runtimes if suits(pin, target, service)), None):
            return pin
        raise SettingError(
            f"the lock file is stale: it has nothing for {target.arch} with glibc {target.glibc} "
            f"and Python {target.python}. Run inferfleet lock where it can reach this host.",
            "runtime",
        )
    if not (service.runtime.has_wheels or service.runtime.image):
        return None

    def resolve() -> RuntimePin:
        holders = (name, name + BATCH_SUFFIX)
        seen = (other.seen.service(one) for other in run.plans.values() for one in holders)
        return pin_runtime(service, target, [pin for one in seen for pin in one.pins])

    own = still_holding(service, target, plan.seen.service(name).pins)
    return own or run.once(("runtime", name, target), resolve)
