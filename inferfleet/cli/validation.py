"""All that can be known about a fleet without a host or the hub."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from inferfleet.artifacts.convertible import describe
from inferfleet.artifacts.local import (
    attachments,
    local_model,
    local_selection,
    local_shape,
    local_wheels,
)
from inferfleet.artifacts.staleness import fresh_lock
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import FleetFile, Service, fleet_path, load_fleet
from inferfleet.fleet.access import read_access
from inferfleet.fleet.lock import load_lock, lock_notes
from inferfleet.fleet.secrets import (
    is_at_hand,
    read_secret_variables,
    read_secrets,
    read_team_keys,
    read_tls,
)
from inferfleet.plan.release.preview import on_host, preview
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.rollout.questions import questions_of
from inferfleet.plan.software.companions import delivered
from inferfleet.plan.software.locks import unpinned
from inferfleet.plan.software.models import Model
from inferfleet.plan.software.wheels import check_distinct
from inferfleet.plan.validate.checks import check_fleet, check_spec, naming_overrides
from inferfleet.plan.validate.fit import needs_shape
from inferfleet.plan.workloads.batches import prompts_of
from inferfleet.plan.workloads.benches import samples_of
from inferfleet.plan.workloads.tuning import candidates


def load_offline(
    given: str | None, hashes: bool = True
) -> tuple[FleetFile, dict[str, ReleaseSpec], list[str]]:
    """The file, each service's release spec, and the warnings. Without `hashes` no id is real."""
    file = load_fleet(fleet_path(given))
    warnings = check_fleet(file)
    specs, lock, unlike = {}, load_lock(file), file.fleet.unlike_hosts()
    # Then wheels and models need not be here themselves.
    is_bundled = lock is not None and file.bundle.is_dir()
    for name, service in file.fleet.services.items():
        with file.at("services", name):
            model, here = _model_here(service, is_bundled, hashes), {}
            if model and needs_shape(file.fleet, name):
                model = replace(model, shape=local_shape(service))
            for text, companion in delivered(service).items():
                with companion.blamed():
                    if found := _model_here(companion.service, is_bundled, hashes):
                        here[text] = found
            specs[name] = preview(file, name, attachments(service, hashes=hashes), model, here)
            if not is_bundled:
                # Whether the wheels suit the hosts, only a survey tells.
                check_distinct(list(local_wheels(service)))
            if service.batch:
                prompts_of(service, service.batch)
            samples_of(service)
            questions_of(service)
            attachments(service, for_bench=True, hashes=False)
            candidates(service)
        for host in (host for host in unlike if name in file.fleet.services_on(host)):
            with naming_overrides(file, host), file.at("services", name):
                doubtful = check_spec(on_host(file, specs[name], host), is_preview=True)
            warnings += file.warnings(name, doubtful)
        # Only a warning, so that a file can be checked where its secrets are not at hand.
        with _as_warning(warnings), file.at("services", name):
            read_secrets(service, ENGINES[service.engine].key_variable)
    for name, gateway in file.fleet.all_gateways.items():
        keys, tls = file.fleet.gateway_keys(name), gateway.tls
        is_whole = tls and (not tls.key or is_at_hand(tls.key))
        with nullcontext() if is_whole else _as_warning(warnings), file.at(*keys):
            if tls:
                read_tls(tls, at=())
    for name, shared in file.fleet.gateways.items():
        is_whole = all(is_at_hand(key) for team in shared.keys.values() for key in team.key)
        with nullcontext() if is_whole else _as_warning(warnings), file.at("gateways", name):
            read_team_keys(shared)
    for name, group in file.fleet.groups.items():
        with _as_warning(warnings), file.at("groups", name):
            read_access(group)
        for host, override in group.overrides.items():
            with _as_warning(warnings), file.at("groups", name, "overrides", host):
                read_access(group.for_host(host))
                read_secret_variables(override.env)
    if lock:
        warnings += lock_notes(file)
        warnings += [file.document.message(*warning) for warning in unpinned(lock, file.fleet)]
        with _as_warning(warnings):
            fresh_lock(file, hashes=hashes)
    return file, specs, list(dict.fromkeys(warnings))


@contextmanager
def _as_warning(warnings: list[str]) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        warnings += str(failure).splitlines()


def _model_here(service: Service, is_bundled: bool, hashes: bool) -> Model | None:
    source = service.model
    if source.where != "controller" or (is_bundled and not source.is_here):
        return None
    model = local_model(service) if hashes else Model(source.name, local_selection(service))
    if model.selection.convert:
        try:
            describe(Path(service.model.location))
        except Failure as failure:
            raise SettingError(str(failure), "model") from None
    return model
