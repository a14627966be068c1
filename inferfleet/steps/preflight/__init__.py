"""Finds every problem on every host, before anything is changed."""

from collections.abc import Callable, Iterator

from inferfleet.errors import Failure, Problem
from inferfleet.fleet.versions import agree
from inferfleet.plan.release.confinement import confinement_problems
from inferfleet.plan.validate.checks import port_problems
from inferfleet.plan.validate.host_problems import driver_problems, file_problems, install_problems
from inferfleet.probe.host.disk import shortfalls
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.context.server import Server
from inferfleet.steps.context.survey import survey_fleet
from inferfleet.steps.gateway.discovery import gateway_problems
from inferfleet.steps.preflight.ranks import rank_problems
from inferfleet.steps.resolve import servers
from inferfleet.steps.resolve.lockfile import lock_of
from inferfleet.steps.resolve.models import model_pin
from inferfleet.steps.rpc.worker import work


def check(plan: HostPlan) -> None:
    """Refuse the whole run if any host could not start what the fleet file asks of it."""
    run = plan.run
    run.call_once(lambda: servers.refuse(run, _examine(run, _all_problems)))
    servers.serving(run)


def report_problems() -> None:
    """Survey every host that answers, and end the run with all that `check` would find."""
    run = survey_fleet()
    run.pursue("check")
    run.report = run.report or "table"
    run.call_once(lambda: run.problems.update(_examine(run, _all_problems)))


def check_drivers(plan: HostPlan) -> None:
    run = plan.run
    run.call_once(lambda: servers.refuse(run, _examine(run, _driver_alone)))


def _examine(run: Run, look: Callable[[HostPlan], Iterator[Problem]]) -> dict[str, list[Problem]]:
    def examine(plan: HostPlan) -> list[Problem]:
        try:
            lock_of(run)
        except Failure as failure:
            return [Problem.of("lock", str(failure))]
        return list(dict.fromkeys(look(plan)))

    return dict(zip(run.plans, run.each(examine, run.plans.values()), strict=True))


def _driver_alone(plan: HostPlan) -> Iterator[Problem]:
    driver = servers.driver_of(plan)
    if not (driver and driver.wanted):
        return
    yield from install_problems(driver, plan.services)
    yield from _key_problems(plan)
    try:
        with plan.run.file.at("groups", plan.group, "accelerator"):
            driver.hardware()
    except Failure as failure:
        yield Problem.of("cards", str(failure))
    if driver.needs_install and servers.is_serving(plan):
        cause = f"it is serving, and driver {driver.wanted} would stop that."
        yield Problem("busy", cause, "Run serve, which changes it in the rollout, or stop first.")


def _all_problems(plan: HostPlan) -> Iterator[Problem]:
    # All else would be worked out as if the other fleet's service were this one's.
    if found := list(plan.owned.clashes("serve")):
        yield from found
        return
    if driver := servers.driver_of(plan):
        is_taken_over = servers.is_taken_over(plan)
        found += install_problems(driver, [*plan.services, *plan.dropped], is_taken_over)
        found += driver_problems(driver, is_taken_over, servers.has_room(plan))
        found += [*_key_problems(plan), *_driver_against_lock(plan)]
    yield from found
    host = servers.planned(plan.run)[plan.host.name]
    # With the number of replicas that fill has come to.
    placed = plan.services | {server.name: server.service for server in host.servers}
    for name, service in placed.items():
        for error in port_problems(name, service, plan.seen, plan.dropped):
            keys = ("services", name, *error.keys)
            yield Problem.of("port", plan.run.file.document.message(keys, str(error)))
    gateways = plan.run.call_once(lambda: list(gateway_problems(plan.run)))
    yield from (problem for where, problem in gateways if where == plan.host.name)
    if plan.is_passed_over:
        return
    # Where the cause is known, the vendor tool's complaint adds nothing.
    knows_why = any(one.is_error and one.check in ("driver", "secure boot") for one in found)
    yield from (one for one in host.problems if not (knows_why and one.check == "cards"))
    yield from (p for server in host.servers for p in confinement_problems(server.deployment))
    yield from rank_problems(plan)
    yield from file_problems(plan.seen, [server.deployment for server in host.servers])
    yield from _disk_problems(plan, host.servers)
    if plan.run.dry or plan.run.goal == "check":
        yield from (problem for server in host.servers for problem in _conda_problems(server))
    for server in (server for server in host.servers if server.deployment.start_reason):
        plan.run.warn(plan.owned.replacing_warnings(server.name, "replaces"))


def _conda_problems(server: Server) -> Iterator[Problem]:
    """serve finds this out as it stages, which a check or a dry run does not do."""
    plan, environment = server.plan, server.deployment.spec.environment
    is_lacking = ("runtimes", environment.id) in server.deployment.lacking
    if not (environment.packages and is_lacking) or environment.pin:
        return
    request = {
        "packages": environment.packages,
        "platform": environment.platform,
        "glibc": plan.seen.machine["glibc"],
        "prefix": environment.location(plan.seen.layout),
    }
    try:
        plan.run.call_once(
            lambda: work(server.name, "try_solving", **request), key=(*request.values(),)
        )
    except Failure as failure:
        keys = ("services", server.name, "runtime")
        yield Problem.of("service", plan.run.file.document.message(keys, str(failure)))


def _key_problems(plan: HostPlan) -> Iterator[Problem]:
    mirror = plan.accelerator.repository
    if mirror and mirror.key and mirror.key.folder and not mirror.key.path.is_file():
        keys = ("groups", plan.group, "accelerator", "repository", "key")
        cause = plan.run.file.document.message(keys, f"{mirror.key.path} is not a file.")
        yield Problem("driver", cause, "Paths start at the fleet file.")


def _driver_against_lock(plan: HostPlan) -> Iterator[Problem]:
    lock, driver = lock_of(plan.run), servers.driver_of(plan)
    pin = lock and lock.drivers.get(plan.group)
    if pin and not pin.asked and driver and driver.loaded and not agree(pin.version, driver.loaded):
        cause = f"the host has driver {driver.loaded}, and the lock file has {pin.version}."
        yield Problem("lock", cause, "Set accelerator.driver, or lock again.", is_error=False)


def _disk_problems(plan: HostPlan, here: list[Server]) -> Iterator[Problem]:
    """By the sizes that are known by now. Each transfer and installation looks again."""
    items = {}
    for server in here:
        spec = server.deployment.spec
        runtime = spec.environment.pin
        for store, item in server.deployment.lacking:
            if store == "models":
                pin = model_pin(plan.run, server.service_name, spec.companion_called(item))
                items[store, item] = pin.files if pin and not pin.convert else []
            elif runtime and store == "runtimes":
                if item == spec.environment.base or not runtime.python:
                    items[store, item] = runtime.conda
                else:
                    items["packages", item] = runtime.all_wheels
    wanted = [
        {"store": store, "item": item, "entries": [blob.model_dump() for blob in blobs]}
        for (store, item), blobs in items.items()
    ]
    if not wanted:
        return
    for disk in plan.agent.remote(shortfalls)(wanted):
        needed, free = (f"{disk[key] / 1e6:,.0f} MB" for key in ("needed", "free"))
        cause = f"{disk['folder']} has {free} free, and needs {needed}."
        yield Problem("disk", cause, "Make room there, or mount a larger disk on it.")
