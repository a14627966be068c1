"""Finds out which files each service's model is, and what shape it has."""

from dataclasses import replace
from itertools import product

from inferfleet.engines import ENGINES
from inferfleet.fleet.lock import ModelPin
from inferfleet.plan.fit import is_fitted
from inferfleet.plan.models import Model, hub_request, model_on_host, pinned_model
from inferfleet.plan.shapes import CONFIG, read_shape
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.steps.locking import locked_pins
from inferfleet.steps.pinning import check_local_conversion, pin_model, with_shape
from inferfleet.steps.run import HostPlan, Run


def find_model(plan: HostPlan, name: str) -> Model:
    run, service = plan.run, plan.services[name]
    if service.model.where != "host":
        pin = model_pin(run, name)
        model = pinned_model(service, pin) if pin else _model_that_hosts_have(run, name)
        assert model, "a model is left unpinned only when the hosts have it"
        return model
    files = plan.seen.paths[service.model.location]
    model = model_on_host(service, ENGINES[service.engine], files)
    if not _needs_shape(run, name):
        return model
    sizes = {file: size for file, (size, _) in (files or {}).items()}
    config = plan.seen.texts[f"{service.model.location}/{CONFIG}"]
    return replace(model, shape=read_shape(config, sizes))


def model_pin(run: Run, name: str) -> ModelPin | None:
    """None for a hub model that some host has, and for a model that lies on the hosts."""
    return run.once(("model", name), lambda: _pin(run, name))


def _pin(run: Run, name: str) -> ModelPin | None:
    service = run.file.fleet.services[name]
    if pins := locked_pins(run, name):
        unfitted = {} if _needs_shape(run, name) else {"shape": None}
        return pins.model and pins.model.model_copy(update=unfitted)
    if service.model.where == "host" or _model_that_hosts_have(run, name):
        return None
    pin = pin_model(service)
    item = pinned_model(service, pin).id
    if not any(item in plan.seen.stores["models"] for plan in run.plans.values()):
        check_local_conversion(service, pin)
    return with_shape(service, pin) if _needs_shape(run, name) else pin


def _needs_shape(run: Run, name: str) -> bool:
    service = run.file.fleet.services[name]
    return is_fitted(service, run.file.fleet.groups[service.group].accelerator.kind)


def _model_that_hosts_have(run: Run, name: str) -> Model | None:
    """A rerun needs no hub, and a push to the model's repository restarts nothing."""
    service = run.file.fleet.services[name]
    asked = hub_request(service, ENGINES[service.engine])
    for plan, holder in product(run.plans.values(), (name, name + BATCH_SUFFIX)):
        model = plan.seen.service(holder).manifest.get("model", {})
        if service.model.where == "hub" and model.get("asked") == asked:
            return Model.from_manifest(model)
    return None
