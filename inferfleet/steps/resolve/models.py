"""Finds out which files each service's model and its companions are, and what shape it has."""

import posixpath
from dataclasses import replace
from itertools import product

from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Service
from inferfleet.fleet.lock import ModelPin
from inferfleet.plan.software import models
from inferfleet.plan.software.companions import companions
from inferfleet.plan.software.model_files import ModelFolder, check_whole, link_folders
from inferfleet.plan.validate.fit import needs_shape
from inferfleet.probe.layout import BATCH_SUFFIX
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.resolve.lockfile import locked_pins
from inferfleet.steps.resolve.pins import check_local_conversion, pin_model, with_shape


def find_model(plan: HostPlan, name: str) -> models.Model:
    run, service = plan.run, plan.services[name]
    if service.model.where != "host":
        return _delivered(run, name)
    model = _on_host(plan, service)
    folder = plan.seen.models[service.model.location]
    return replace(model, shape=folder.shape()) if needs_shape(run.file.fleet, name) else model


def find_companions(plan: HostPlan, name: str) -> dict[str, models.Model]:
    found = {}
    for text, companion in companions(plan.services[name]).items():
        service, path = companion.service, companion.source.location
        with companion.blamed():
            if companion.source.where != "host":
                found[text] = _delivered(plan.run, name, text)
            elif path in plan.seen.models:
                # A file is mounted alone: its folder may be /etc.
                found[text] = _on_host(plan, service, folder=path)
            elif not service.runtime.image and not path.startswith(f"{plan.seen.root}/"):
                raise SettingError(f"{path} is not on the host. Put it there, or write ./path.")
    return found


def service_of(run: Run, name: str, companion: str | None = None) -> Service:
    """With a companion's name, the service as if that were its model."""
    service = run.file.fleet.services[name]
    return companions(service)[companion].service if companion else service


def model_pin(run: Run, name: str, companion: str | None = None) -> ModelPin | None:
    """None for a hub model that some host has, and for a model that lies on the hosts."""
    return run.call_once(_pin, run, name, companion)


def _on_host(plan: HostPlan, service: Service, folder: str | None = None) -> models.Model:
    path = service.model.location
    seen = plan.seen.models.get(path, ModelFolder())
    if not seen.sizes:
        check_whole(service, seen, ())
    model = models.model_on_host(service, ENGINES[service.engine], plan.seen.paths[path])
    model = replace(model, folder=folder or model.folder)
    check_whole(service, seen, model.selection.files)
    if not service.runtime.image:
        return model
    if model.selection.entry and model.mounted == path:
        # The container engine follows the link of a file that is mounted alone.
        shards = (posixpath.join(posixpath.dirname(path), name) for name in seen.sizes)
        return replace(model, linked=tuple(shards))
    return replace(model, linked=link_folders(service, seen, model.mounted or path))


def _delivered(run: Run, name: str, companion: str | None = None) -> models.Model:
    if pin := model_pin(run, name, companion):
        return models.pinned_model(service_of(run, name, companion), pin)
    model = _model_that_hosts_have(run, name, companion)
    assert model, "a model is left unpinned only when the hosts have it"
    stored = (plan.seen.stored_models.get(model.id) for plan in run.plans.values())
    folder = next(filter(None, stored), None)
    # A release records only part of a shape, and that part must stay as it is.
    if folder and model.shape and (shape := folder.shape()):
        return replace(model, shape=replace(shape, **model.shape.recorded()))
    return model


def _pin(run: Run, name: str, companion: str | None) -> ModelPin | None:
    service, pins = service_of(run, name, companion), locked_pins(run, name)
    is_fit_checked = needs_shape(run.file.fleet, name) and not companion
    if pins and (pin := pins.companions.get(companion) if companion else pins.model):
        return pin if is_fit_checked else pin.model_copy(update={"shape": None})
    if service.model.where == "host" or _model_that_hosts_have(run, name, companion):
        return None
    pin = pin_model(service)
    item = models.pinned_model(service, pin).id
    if not any(item in plan.seen.stores["models"] for plan in run.plans.values()):
        check_local_conversion(service, pin)
    return with_shape(service, pin) if is_fit_checked else pin


def _model_that_hosts_have(run: Run, name: str, companion: str | None) -> models.Model | None:
    """A rerun needs no hub, and a push to the model's repository restarts nothing."""
    service = service_of(run, name, companion)
    if service.model.where != "hub":
        return None
    holders = product(run.plans.values(), (name, name + BATCH_SUFFIX))
    manifests = (plan.seen.service(holder).manifest for plan, holder in holders)
    request = models.hub_request(service, ENGINES[service.engine])
    return models.served_model(manifests, request, companion)
