"""Finds out which files each service's model is, and what shape it has."""

from dataclasses import replace
from itertools import product
from pathlib import Path

from inferfleet.artifacts.local import local_model, local_shape, model_folder
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError
from inferfleet.plan.fit import is_fitted
from inferfleet.plan.models import (
    DESCRIPTION_FILES,
    Model,
    hub_request,
    model_id,
    model_on_host,
    select_files,
)
from inferfleet.plan.shapes import CONFIG, read_shape
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.probe.survey import small_text
from inferfleet.steps.console import progress
from inferfleet.steps.run import HostPlan, Run
from inferfleet.steps.worker import work


def find_model(plan: HostPlan, name: str) -> Model:
    run, service = plan.run, plan.services[name]
    if service.model.where != "host":
        return run.once(("model", name), lambda: _model_to_send(run, name))
    files = plan.seen.paths[service.model.location]
    model = model_on_host(service, ENGINES[service.engine], files)
    if not _needs_shape(run, name):
        return model
    sizes = {file: size for file, (size, _) in (files or {}).items()}
    config = plan.seen.texts[f"{service.model.location}/{CONFIG}"]
    return replace(model, shape=read_shape(config, sizes))


def _needs_shape(run: Run, name: str) -> bool:
    service = run.file.fleet.services[name]
    return is_fitted(service, run.file.fleet.groups[service.group].accelerator.kind)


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
        return replace(model, shape=local_shape(service)) if _needs_shape(run, name) else model
    except Failure as failure:
        raise SettingError(str(failure), "model") from None


def _model_that_hosts_have(run: Run, name: str) -> Model | None:
    """A rerun needs no hub, and a push to the model's repository restarts nothing."""
    service = run.file.fleet.services[name]
    asked = hub_request(service, ENGINES[service.engine])
    for plan, holder in product(run.plans.values(), (name, name + BATCH_SUFFIX)):
        model = plan.seen.service(holder).manifest.get("model", {})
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
    shape = None
    if _needs_shape(run, name) and CONFIG in selection.files:
        folder = work(repository, "download", repository=repository, commit=commit, files=[CONFIG])
        shape = read_shape(small_text(Path(folder, CONFIG)), found["sizes"])
    identity = model_id(service, selection, [repository, commit])
    return Model(identity, selection, hub_request(service, engine), commit, shape=shape)
