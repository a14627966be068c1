"""Installs the driver: at once on an idle host, and in the rollout on one that serves."""

from collections.abc import Callable
from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure
from inferfleet.plan.host.drivers import Driver
from inferfleet.steps.context.operations import Change, apply
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.driver import packages, swap
from inferfleet.steps.driver.packages import PackageChanges
from inferfleet.steps.install.staging import try_runtime, write_release
from inferfleet.steps.preflight import check_drivers
from inferfleet.steps.resolve.servers import driver_of, is_serving, replan, servers
from inferfleet.steps.rpc.connection import ConnectionLost


def stage_driver(plan: HostPlan) -> OperationMeta:
    """Install the driver on an idle host, and download it to one that serves."""
    return apply(plan, "Stage the driver", driver_changes(plan))


def driver_changes(plan: HostPlan) -> list[Change]:
    driver, changes = driver_of(plan), []
    if driver and driver.needs_install and is_serving(plan):
        changes.append(Change(f"download driver {driver.wanted}", partial(_prepare_swap, plan)))
    elif driver and driver.needs_install:
        changes.append(Change(_installing(driver), partial(_install_and_replan, plan)))
    return changes + _settling(plan, driver)


def install_driver(plan: HostPlan) -> OperationMeta:
    """The driver alone. A host that serves is refused, as only a rollout may stop its engines."""
    plan.run.pursue("install drivers")
    check_drivers(plan)
    driver, changes = driver_of(plan), []
    if driver and driver.needs_install:
        changes.append(Change(_installing(driver), partial(_install, plan)))
    added = apply(plan, "Install the driver", changes + _settling(plan, driver))
    plan.run.drivers[plan.host.name] = driver.loaded if driver else None
    return added


def swap_driver(plan: HostPlan) -> None:
    """Change the driver of a host whose services are stopped, and try their runtimes on it."""
    old = _driver(plan)
    plan.host.log(_installing(old))
    try:
        with plan.timed("driver"):
            _install_and_replan(plan)
            for server in (one for one in servers(plan) if one.deployment.has_new_runtime):
                write_release(server)
                try_runtime(server)
    except ConnectionLost:
        raise
    except Failure as failure:
        raise Failure(f"cannot serve on driver {old.wanted}: {failure}") from None


def loaded_driver(plan: HostPlan) -> str | None:
    driver = _as_found(plan)
    return driver.loaded if driver else None


def running_driver(plan: HostPlan) -> str | None:
    """As a fleet file would name it."""
    driver = _as_found(plan)
    return driver.running if driver else None


def driver_to_return_to(plan: HostPlan, version: str | None) -> Driver | None:
    """None if the host has that version, or has a driver that inferfleet does not manage."""
    driver = _as_found(plan)
    if not (driver and driver.wanted and version):
        return None
    old = driver.asking(driver=version)
    return old if old.needs_install else None


def prepare_return(plan: HostPlan, version: str | None) -> Callable[[], None] | None:
    """Download an earlier driver, if the host has another now. Returns what swaps it in."""
    if version and (driver := _as_found(plan)) and driver.wanted:
        swap.look_again(plan, driver)
    if not (old := driver_to_return_to(plan, version)):
        return None
    return partial(swap.swap, plan, old, packages.download(plan, old))


def _as_found(plan: HostPlan) -> Driver | None:
    """Without the lock file, which may be stale when a rollback is wanted."""
    return driver_of(plan, plan.accelerator)


def _installing(driver: Driver) -> str:
    was = f" in place of {driver.loaded}" if driver.loaded else ""
    reboot = ", and reboot if need be" if driver.accelerator.reboot else ""
    return f"install driver {driver.wanted}{was}{reboot}"


def _settling(plan: HostPlan, driver: Driver | None) -> list[Change]:
    if not (driver and driver.is_unsettled):
        return []
    settle = partial(swap.settle, plan, driver)
    return [Change(f"hold and configure driver {driver.wanted}", settle)]


def _driver(plan: HostPlan) -> Driver:
    driver = driver_of(plan)
    assert driver, "only a host with cards has a driver to change"
    return driver


def _download(plan: HostPlan) -> PackageChanges:
    return plan.run.call_once(packages.download, plan, _driver(plan), key=plan)


def _prepare_swap(plan: HostPlan) -> None:
    _download(plan)
    old = _driver(plan)
    if not (old.runs_its_packages and packages.is_offered(plan, old.asking(driver=old.running))):
        cause = f"The repository cannot restore driver {old.loaded}"
        plan.warn(f"{cause}, so a failed swap would stop serving.")


def _install(plan: HostPlan) -> None:
    swap.swap(plan, _driver(plan), _download(plan))


def _install_and_replan(plan: HostPlan) -> None:
    _install(plan)
    replan(plan)
