"""All that can be known about a fleet without a host or the hub."""

from pathlib import Path

from inferfleet.artifacts.convertible import describe
from inferfleet.artifacts.local import attachments, local_model
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import FleetFile, Service, fleet_path, load_fleet
from inferfleet.fleet.secrets import read_secrets
from inferfleet.plan.checks import check_fleet
from inferfleet.plan.models import Model
from inferfleet.plan.preview import preview
from inferfleet.plan.releases import Blueprint


def load_offline(given: str | None) -> tuple[FleetFile, dict[str, Blueprint], list[str]]:
    """The file, each service's blueprint, and the warnings."""
    file = load_fleet(fleet_path(given))
    warnings = check_fleet(file)
    blueprints = {}
    for name, service in file.fleet.services.items():
        with file.at("services", name):
            blueprints[name] = preview(file, name, attachments(service), _model_here(service))
        # Only a warning, so that a file can be checked where its secrets are not at hand.
        try:
            with file.at("services", name):
                read_secrets(service, ENGINES[service.engine].key_variable)
        except Failure as failure:
            warnings.append(str(failure))
    return file, blueprints, warnings


def _model_here(service: Service) -> Model | None:
    if service.model.where != "controller":
        return None
    model = local_model(service)
    if model.selection.convert:
        try:
            describe(Path(service.model.location))
        except Failure as failure:
            raise SettingError(str(failure), "model") from None
    return model
