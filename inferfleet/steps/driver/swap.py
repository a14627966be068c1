"""Changes one host's driver, and believes it only when the cards show."""

import time
from dataclasses import replace
from functools import partial

import gevent

from inferfleet.agent.host import kernel
from inferfleet.errors import Failure, counted
from inferfleet.fleet import LOCAL
from inferfleet.fleet.versions import agree
from inferfleet.plan.host.drivers import Driver
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.survey import survey_again
from inferfleet.steps.driver import packages
from inferfleet.steps.driver.packages import PackageChanges
from inferfleet.steps.driver.reboot import reboot
from inferfleet.steps.rpc.connection import ConnectionLost


def swap(plan: HostPlan, driver: Driver, order: PackageChanges) -> None:
    recipe, may_reboot = driver.recipe, driver.accelerator.reboot and plan.host.name != LOCAL
    modules = [*recipe.unload, *recipe.blacklist]
    stuck = plan.agent.remote(kernel.unload)(services=driver.vendor.holders, modules=modules)
    if stuck and not may_reboot:
        raise Failure(
            f"the old module is in use ({stuck}). No package of the driver was changed. "
            "Stop what uses the cards, or set accelerator.reboot: true."
        )
    if stuck and (users := look_again(plan, driver).card_users):
        raise Failure(f"{', '.join(users[:3])} is using a card. Stop it: a reboot would.")
    packages.install(plan, driver, order)
    added, driver = driver.missing_tools, look_again(plan, driver)
    packages.hold(plan, driver)
    _configure(plan, driver, added)
    if not stuck:
        try:
            return _load(plan, driver)
        except ConnectionLost:
            raise
        except Failure as failure:
            if not may_reboot:
                raise Failure(f"{failure} A reboot may help: see accelerator.reboot.") from None
            plan.host.log(str(failure))
    reboot(plan)
    return _load(plan, driver)


def settle(plan: HostPlan, driver: Driver) -> None:
    """Give a running driver what it lacks, without a restart."""
    packages.add_missing(plan, driver)
    added, driver = driver.missing_tools, look_again(plan, driver)
    _configure(plan, driver, added)
    hold = partial(packages.hold, plan, driver)
    load = plan.agent.remote(kernel.load)
    starts = (partial(load, modules=[], services=[name]) for name in driver.recipe.services)
    for step in (hold, partial(load, modules=driver.recipe.load, services=[]), *starts):
        try:
            step()
        except Failure as failure:
            # The driver works, so these need not keep a fleet from serving.
            if isinstance(failure, ConnectionLost) or not plan.run.serves:
                raise
            plan.warn(f"Driver {driver.wanted}: {failure}")
    if look_again(plan, driver).lacks_fabric:
        raise Failure("the fabric manager does not start. See its journal.")


def look_again(plan: HostPlan, driver: Driver) -> Driver:
    plan.seen = survey_again(plan)
    now = replace(driver, host=plan.seen)
    plan.run.drivers[plan.host.name] = now.loaded
    return now


def _configure(plan: HostPlan, driver: Driver, added: list[str]) -> None:
    """`added` are the tools that have just been installed."""
    recipe = driver.recipe
    docker_is_stale = plan.agent.remote(kernel.configure)(
        files=driver.files,
        huge_pages=driver.huge_pages,
        docker_runtime=recipe.docker_runtime,
        restarts_docker=recipe.docker_tool in added,
    )
    if docker_is_stale:
        cause = "Docker finds the cards only after a restart, which would stop its containers"
        plan.warn(f"{cause}. Run there: systemctl restart docker")


def _load(plan: HostPlan, driver: Driver) -> None:
    """It is believed only when the module is the wanted one, and shows every card."""
    plan.agent.remote(kernel.load)(modules=driver.recipe.load, services=driver.recipe.services)
    deadline = time.monotonic() + driver.vendor.start_seconds
    with plan.progress("waiting for the cards") as report:
        while True:
            now = look_again(plan, driver)
            count = driver.accelerator.count or len(now.vendor.cards(now.system))
            if not agree(driver.wanted or "", now.loaded or ""):
                loaded = now.loaded or "not the vendor one"
                raise Failure(f"the loaded module is {loaded}. See dkms status.")
            if len(now.listed) >= count:
                break
            if time.monotonic() > deadline:
                raise Failure(f"the driver shows {len(now.listed)} of {count} cards. See dmesg.")
            report("up", len(now.listed), count)
            gevent.sleep(2)
    plan.host.log(f"driver {now.loaded} is loaded, and shows {counted(len(now.listed), 'card')}")
