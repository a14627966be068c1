"""Holds a run to its lock file."""

from inferfleet.artifacts import staleness
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator, FleetFile
from inferfleet.fleet.lock import Lock, RuntimePin, ServicePins, lock_notes
from inferfleet.plan.software.locks import runtime_request, suits, target_of, unpinned
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.resolve.pins import hashing, pin_runtime, still_holding


def fresh_lock(file: FleetFile) -> Lock | None:
    """With a bar, as a local model may have to be hashed."""
    with hashing("lock file") as report:
        return staleness.fresh_lock(file, report)


def lock_of(run: Run) -> Lock | None:
    def read() -> Lock | None:
        run.warn(lock_notes(run.file))
        if lock := fresh_lock(run.file):
            run.warn(run.file.document.message(*one) for one in unpinned(lock, run.file.fleet))
        return lock

    return run.call_once(read)


def locked_pins(run: Run, name: str) -> ServicePins | None:
    lock = lock_of(run)
    return lock.services.get(name, ServicePins()) if lock else None


def accelerator_of(plan: HostPlan) -> Accelerator:
    """As the fleet file has it, with the lock's version of a managed driver."""
    accelerator, lock = plan.accelerator, lock_of(plan.run)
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
    return own or run.call_once(resolve, key=(name, target))
