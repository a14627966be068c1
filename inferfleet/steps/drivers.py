"""Installs the driver: at once on an idle host, and in the rollout on one that serves."""

from functools import partial

from pyinfra.api.operation import OperationMeta

from inferfleet.errors import Failure
from inferfleet.plan.drivers import Driver
from inferfleet.steps import driver_change, driver_packages
from inferfleet.steps.changes import Change, apply
from inferfleet.steps.checking import check_drivers
from inferfleet.steps.driver_packages import Order
from inferfleet.steps.link import LinkLost
from inferfleet.steps.planning import driver_of, is_serving, replan, servers
from inferfleet.steps.run import HostPlan
from inferfleet.steps.staging import try_runtime, write_release


def stage_driver(plan: HostPlan) -> OperationMeta:
    """Install the driver on an idle host, and download it to one that serves."""
    driver, changes = driver_of(plan), []
    if driver and driver.needs_install and is_serving(plan):
        changes.append(Change(f"download driver {driver.wanted}", partial(_prepare_swap, plan)))
    elif driver and driver.needs_install:
        changes.append(Change(_installing(driver), partial(_install_and_replan, plan)))
    return apply(plan, "Stage the driver", changes + _settling(plan, driver))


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


def swap_driver(plan: HostPlan) -> list[str]:
    """Stop the host's services, which it returns, and change the driver. A failure undoes both."""
    old, order = _driver(plan), _download(plan)
    stopping = [name for name in plan.services if not plan.seen.service(name).stopped]
    plan.host.log(_installing(old))
    for name in stopping:
        plan.agent.call("stop", name=name)
        plan.standing(name).state = "stopped"
    try:
        driver_change.swap(plan, old, order)
        replan(plan)
        for server in (one for one in servers(plan) if one.deployment.has_new_runtime):
            write_release(server)
            try_runtime(server)
    except LinkLost:
        raise
    except Failure as failure:
        outcome = _restore(plan, old, stopping)
        raise Failure(f"cannot serve on driver {old.wanted}: {failure}\n{outcome}") from None
    return stopping


def start_again(plan: HostPlan, services: list[str]) -> None:
    """Those that the swap has stopped, and that nothing has been done about since."""
    for name in (name for name in services if plan.standing(name).state == "stopped"):
        plan.agent.call("start_again", name=name)
        plan.standing(name).state = "starting"


def _installing(driver: Driver) -> str:
    was = f" in place of {driver.loaded}" if driver.loaded else ""
    return (
        f"install driver {driver.wanted}{was}"
        + ", and reboot if need be" * driver.accelerator.reboot
    )


def _settling(plan: HostPlan, driver: Driver | None) -> list[Change]:
    if not (driver and driver.is_unsettled):
        return []
    settle = partial(driver_change.settle, plan, driver)
    return [Change(f"hold and configure driver {driver.wanted}", settle)]


def _driver(plan: HostPlan) -> Driver:
    driver = driver_of(plan)
    assert driver, "only a host with cards has a driver to change"
    return driver


def _download(plan: HostPlan) -> Order:
    work = partial(driver_packages.download, plan, _driver(plan))
    return plan.run.once(("driver", plan.host.name), work)


def _prepare_swap(plan: HostPlan) -> None:
    _download(plan)
    old = _driver(plan)
    if not (old.runs_its_packages and driver_packages.is_offered(plan, _way_back(old))):
        cause = f"The repository cannot put driver {old.loaded} back"
        plan.run.warn([f"{plan.host.print_prefix}{cause}, so a failed swap would stop serving."])


def _way_back(old: Driver) -> Driver:
    return old.asking(driver=old.running)


def _install(plan: HostPlan) -> None:
    driver_change.swap(plan, _driver(plan), _download(plan))


def _install_and_replan(plan: HostPlan) -> None:
    _install(plan)
    replan(plan)


def _restore(plan: HostPlan, old: Driver, services: list[str]) -> str:
    """Say what the host is left with."""
    try:
        back = driver_change.look_again(plan, _way_back(old))
        if not old.loaded or (back.needs_install and not old.runs_its_packages):
            return "Its services stay stopped: the old driver was not one that can be put back."
        if back.needs_install:
            driver_change.swap(plan, back, driver_packages.download(plan, back))
        start_again(plan, services)
    except Failure as failure:
        return f"Its services stay stopped, as driver {old.loaded} could not be put back: {failure}"
    return f"The host has driver {old.loaded} as before, and its services have been started again."
