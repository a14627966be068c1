"""Blueprints made without asking a host or the hub, for `inferfleet render`."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from inferfleet.engines import ENGINES
from inferfleet.fleet import FleetFile
from inferfleet.plan.checks import hardware_of
from inferfleet.plan.models import CONVERTED_FILE, Model, Selection
from inferfleet.plan.releases import Blueprint, File
from inferfleet.plan.runtimes import plan_environment

_USUAL_MACHINE = {"arch": "x86_64", "glibc": "2.28"}


def preview(
    file: FleetFile, name: str, attachments: Mapping[str, File], model: Model | None
) -> Blueprint:
    """`model` is None when only a host or the hub could say what it is."""
    service = file.fleet.services[name]
    engine, source = ENGINES[service.engine], service.model
    if model is None and source.where == "host":
        path = PurePosixPath(source.location)
        model = Model(source.name, Selection((), path.name), folder=str(path.parent))
    elif model is None:
        entry = CONVERTED_FILE if engine.model_format == "gguf" else ""
        model = Model(f"{source.name}-ID", Selection((), entry))
    hardware = hardware_of(file, service.group, {})
    environment = plan_environment(service, engine, _USUAL_MACHINE)
    return Blueprint(name, service, hardware, environment, model, attachments)
