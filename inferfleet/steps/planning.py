"""Works out every host's servers at once, so that any fault is found before any change."""

from collections.abc import Callable
from typing import TypeVar

from pyinfra import logger

from inferfleet.artifacts.local import attachments, local_model, model_folder
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet.secrets import read_secrets
from inferfleet.plan.checks import check_host, hardware_of
from inferfleet.plan.deployments import Deployment
from inferfleet.plan.models import (
    DESCRIPTION_FILES,
    Model,
    hub_request,
    model_id,
    model_on_host,
    select_files,
)
from inferfleet.plan.releases import Blueprint
from inferfleet.plan.runtimes import plan_environment
from inferfleet.steps.console import progress
from inferfleet.steps.run import HostPlan, Refusal, Run
from inferfleet.steps.server import Server
from inferfleet.steps.worker import work

T = TypeVar("T")


def check(plan: HostPlan) -> None:
    """Refuse the whole run if any host could not start what the fleet file asks of it."""
    run = plan.run

    def check_one(host: HostPlan, name: str) -> None:
        check_host(name, host.services[name], host.seen)

    run.once("check", lambda: _for_all_services(run, check_one))
    servers(plan)
    for name, seen in plan.seen.services.items():
        if name not in plan.services and seen.fleet == run.origin and not seen.stopped:
            logger.warning(
                f"{plan.host.print_prefix}{name} has left the fleet file, but still runs"
            )


def servers(plan: HostPlan) -> list[Server]:
    run = plan.run
    return run.once("servers", lambda: _plan_fleet(run))[plan.host.name]


def _plan_fleet(run: Run) -> dict[str, list[Server]]:
    if not any(plan.services for plan in run.plans.values()):
        raise Refusal("The fleet file gives these hosts no service.")
    return _for_all_services(run, lambda plan, name: Server(plan, _deployment(plan, name)))


def _for_all_services(run: Run, step: Callable[[HostPlan, str], T]) -> dict[str, list[T]]:
    if len(run.plans) < len(run.hosts):
        raise Refusal("Every host must answer. Leave one out with --exclude HOST.")
    results: dict[str, list[T]] = {host: [] for host in run.plans}
    for host, plan in run.plans.items():
        for name in plan.services:
            try:
                with run.file.at("services", name):
                    results[host].append(step(plan, name))
            except Failure as failure:
                plan.fail(failure)
    if run.failures:
        raise Refusal("")
    return results


def _deployment(plan: HostPlan, name: str) -> Deployment:
    run, service, seen = plan.run, plan.services[name], plan.seen
    engine = ENGINES[service.engine]
    secrets = run.once(("secrets", name), lambda: read_secrets(service, engine.key_variable))
    files = run.once(("files", name), lambda: attachments(service))
    if service.model.where == "host":
        model = model_on_host(service, engine, seen.paths[service.model.location])
    else:
        model = run.once(("model", name), lambda: _model_to_send(run, name))
    hardware = hardware_of(run.file, service.group, seen.machine)
    environment = plan_environment(service, engine, seen.machine)
    return Deployment(Blueprint(name, service, hardware, environment, model, files), secrets, seen)


def _model_to_send(run: Run, name: str) -> Model:
    service = run.file.fleet.services[name]
    try:
        if service.model.where == "hub":
            return _model_that_hosts_have(run, name) or _model_from_hub(run, name)
        with progress(f"{service.model.name} (MB)") as report:
            model = local_model(service, lambda file, a, b: report(file, a // 10**6, b // 10**6))
        on_a_host = any(model.id in plan.seen.stores["models"] for plan in run.plans.values())
        if model.selection.convert and not on_a_host:
            work(service.model.name, "check_convertible", folder=str(model_folder(service)))
        return model
    except Failure as failure:
        raise SettingError(str(failure), "model") from None


def _model_that_hosts_have(run: Run, name: str) -> Model | None:
    """A rerun needs no hub, and a push to the model's repository restarts nothing."""
    service = run.file.fleet.services[name]
    asked = hub_request(service, ENGINES[service.engine])
    for plan in run.plans.values():
        model = plan.seen.service(name).manifest.get("model", {})
        if model.get("asked") == asked:
            return Model.from_manifest(model)
    return None


def _model_from_hub(run: Run, name: str) -> Model:
    service = run.file.fleet.services[name]
    engine, source = ENGINES[service.engine], service.model
    repository = source.location
    found = work(repository, "list_repository", repository=repository, revision=source.revision)
    commit, selection = found["commit"], select_files(service, engine, found["files"])
    if selection.convert:
        # The small files settle it, before the weights are downloaded.
        files = [file for file in selection.files if file in DESCRIPTION_FILES]
        folder = work(repository, "download", repository=repository, commit=commit, files=files)
        work(repository, "check_convertible", folder=folder)
    identity = model_id(service, selection, [repository, commit])
    return Model(identity, selection, hub_request(service, engine), commit)
