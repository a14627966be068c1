"""Release specs made without asking a host or the hub."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from inferfleet.accelerators import ACCELERATORS, Hardware
from inferfleet.engines import ENGINES
from inferfleet.engines.base import Rank, Toolchain
from inferfleet.errors import check_choice
from inferfleet.fleet import FleetFile, ModelSource
from inferfleet.plan.host.placement import place
from inferfleet.plan.release.spec import File, ReleaseSpec
from inferfleet.plan.software.companions import companions
from inferfleet.plan.software.models import CONVERTED_FILE, Model, Selection
from inferfleet.plan.software.runtimes import plan_environment
from inferfleet.plan.software.shapes import published_shape
from inferfleet.plan.templates import Templates

_USUAL_MACHINE = {"arch": "x86_64", "glibc": "2.28"}


def hardware_of(file: FleetFile, group: str, machine: Mapping[str, Any]) -> Hardware:
    accelerator = file.fleet.groups[group].accelerator
    with file.at("groups", group, "accelerator"):
        check_choice(accelerator.kind, ACCELERATORS, "kind")
        return ACCELERATORS[accelerator.kind].hardware(accelerator, machine)


def stated_hardware(file: FleetFile, host: str) -> Hardware:
    group = file.fleet.group_of(host)
    with file.at("groups", group, "overrides", host, "skip_cards"):
        return hardware_of(file, group, {}).without(file.fleet.override(host).skip_cards)


def preview(
    file: FleetFile,
    name: str,
    attachments: Mapping[str, File],
    model: Model | None,
    here: Mapping[str, Model] | None = None,
    host: str | None = None,
) -> ReleaseSpec:
    """`model` is None when only a host or the hub could say what it is.

    `here` holds those of its companions that have been found on this machine.
    `host` is by default the service's first.
    """
    fleet = file.fleet
    host = host or fleet.hosts_of(name)[0]
    neighbours = fleet.services_on(host)
    service = neighbours[name]
    engine, source = ENGINES[service.engine], service.model
    shape = published_shape(source.name)
    if model is None and source.where == "host":
        path = PurePosixPath(source.location)
        model = Model(source.name, Selection((), path.name), folder=str(path.parent), shape=shape)
    elif model is None:
        entry = CONVERTED_FILE if engine.model_format == "gguf" else ""
        model = Model(f"{source.name}-ID", Selection((), entry), shape=shape)
    hardware = stated_hardware(file, host)
    environment = plan_environment(service, engine, _USUAL_MACHINE)
    with file.at("services"):
        cards = place(neighbours, hardware, held={})[name]
    unseen = {text: _unseen(one.source) for text, one in companions(service).items()}
    parts = (name, service.on_cards(len(cards)), hardware, environment, model, attachments, cards)
    ranks = fleet.ranks_of(name, host)
    return ReleaseSpec(
        *parts,
        templates=Templates.of(file.path),
        companions={**unseen, **(here or {})},
        # Wheels are how a bare host gets its engine.
        toolchain=Toolchain(nvcc=bool(service.runtime.image) or not service.runtime.has_wheels),
        rank=Rank.unseen(ranks.index(host), ranks) if ranks else None,
        host=host,
    )


def on_host(file: FleetFile, spec: ReleaseSpec, host: str) -> ReleaseSpec:
    """The same preview, for another of the service's hosts."""
    return preview(file, spec.name, spec.attachments, spec.model, spec.companions, host)


def with_likely_mount(spec: ReleaseSpec) -> ReleaseSpec:
    """A model on the hosts is a folder, unless it is named as a file. An image gets that alone."""
    source = spec.service.model
    if source.where != "host" or source.location.endswith(".gguf"):
        return spec
    return replace(spec, model=replace(spec.model, selection=Selection(()), folder=source.location))


def _unseen(source: ModelSource) -> Model:
    folder = source.location if source.where == "host" else None
    return Model(f"{source.name}-ID", Selection(()), folder=folder)
