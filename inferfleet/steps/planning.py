"""Works out every host's servers at once, so that any fault is found before any change."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

from pyinfra import logger

from inferfleet.artifacts.local import attachments
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure
from inferfleet.fleet.secrets import read_secrets
from inferfleet.plan.cards import place
from inferfleet.plan.checks import check_blueprint, check_host, check_ports, check_sharing
from inferfleet.plan.deployments import Deployment
from inferfleet.plan.preview import hardware_of
from inferfleet.plan.releases import Blueprint
from inferfleet.plan.runtimes import plan_environment
from inferfleet.steps.finding_models import find_model
from inferfleet.steps.run import HostPlan, Refusal, Run
from inferfleet.steps.server import Server

T = TypeVar("T")


def check(plan: HostPlan) -> None:
    """Refuse the whole run if any host could not start what the fleet file asks of it."""
    run = plan.run

    def check_one(host: HostPlan, name: str) -> None:
        check_host(name, host.services[name], host.seen)

    run.once("check", lambda: for_services(run, check_one, run.file.fleet.services))
    servers(plan)
    for name, seen in plan.seen.services.items():
        has_left = name not in plan.services and seen.fleet == run.origin
        if has_left and not seen.stopped and not seen.is_batch:
            logger.warning(
                f"{plan.host.print_prefix}{name} has left the fleet file, but still runs"
            )


def servers(plan: HostPlan) -> list[Server]:
    run = plan.run
    return run.once("servers", lambda: _plan_fleet(run))[plan.host.name]


def _plan_fleet(run: Run) -> dict[str, list[Server]]:
    if not any(plan.services for plan in run.plans.values()):
        raise Refusal("The fleet file gives these hosts no service.")
    planned: dict[str, list[Blueprint]] = {host: [] for host in run.plans}

    def plan_one(plan: HostPlan, name: str) -> Server:
        blueprint = blueprint_of(plan, name)
        planned[plan.host.name].append(blueprint)
        with run.file.at("services"):
            check_sharing(planned[plan.host.name])
        return server_of(plan, name, blueprint)

    return for_services(run, plan_one, run.file.fleet.services)


def for_services(
    run: Run, step: Callable[[HostPlan, str], T], names: Collection[str]
) -> dict[str, list[T]]:
    """Take `step` for each of the named services on each host, and refuse if any of them fails."""
    if len(run.plans) < len(run.hosts):
        raise Refusal("Every host must answer. Leave one out with --exclude HOST.")
    results: dict[str, list[T]] = {host: [] for host in run.plans}
    for host, plan in run.plans.items():
        for name in (name for name in plan.services if name in names):
            try:
                with run.file.at("services", name):
                    results[host].append(step(plan, name))
            except Failure as failure:
                plan.fail(failure)
    if run.failures:
        raise Refusal("")
    return results


def blueprint_of(plan: HostPlan, name: str, on_empty_host: bool = False) -> Blueprint:
    """With `on_empty_host`, it gets the cards that it would get if nothing were running."""
    run, service, seen = plan.run, plan.services[name], plan.seen
    hardware = hardware_of(run.file, service.group, seen.machine)
    with run.file.at("services"):
        if on_empty_host:
            placing = place(plan.services, replace(hardware, busy=()), held={})
        else:
            placing = place(plan.services, hardware, seen.held_cards)
    engine = ENGINES[service.engine]
    environment = plan_environment(service, engine, seen.machine, seen.queries.get(name))
    files = run.once(("files", name), lambda: attachments(service))
    model = find_model(plan, name)
    return Blueprint(name, service, hardware, environment, model, files, placing[name])


def server_of(plan: HostPlan, name: str, blueprint: Blueprint) -> Server:
    run, variable = plan.run, blueprint.engine.key_variable
    secrets = run.once(("secrets", name), lambda: read_secrets(blueprint.service, variable))
    doubts = [*check_blueprint(blueprint), *check_ports(blueprint, plan.seen)]
    run.warn(run.file.warnings(name, doubts))
    return Server(plan, Deployment(blueprint, secrets, plan.seen))
