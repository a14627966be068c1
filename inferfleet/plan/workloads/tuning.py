"""The candidates of `tune`. Each is a release of a service NAME.tune, which no client can reach."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any

from inferfleet.errors import SettingError
from inferfleet.fleet import Secret, Service
from inferfleet.fleet.schema.service import Fill
from inferfleet.plan.host.placement import all_cards, place
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.plan.validate.checks import check_service, check_sharing
from inferfleet.plan.workloads.batches import set_apart
from inferfleet.probe.layout import TUNE_SUFFIX
from inferfleet.probe.records import Manifest

Settings = Mapping[tuple[str, ...], Any]


@dataclass(frozen=True)
class Candidate:
    # Only those that differ from the fleet file's, each by its place in a service.
    settings: Settings = field(default_factory=dict)

    def __str__(self) -> str:
        pairs = (f"{_key(keys[-1])}={_scalar(value)}" for keys, value in self.settings.items())
        return " ".join(pairs) or "the current settings"

    def applied_to(self, service: Service) -> Service:
        parts = {"args": dict(service.args), "env": dict(service.env), "workload": {}}
        changes: dict[str, Any] = {}
        for (*section, key), value in self.settings.items():
            (parts[section[0]] if section else changes)[key] = value
        workload = service.workload.model_copy(update=parts.pop("workload"))
        return service.model_copy(update={**changes, **parts, "workload": workload})

    def lines(self) -> list[str]:
        """As they go into the fleet file, under the service."""
        lines: list[str] = []
        for (*section, key), value in self.settings.items():
            lines += [f"{name}:" for name in section if f"{name}:" not in lines]
            lines.append(f"{'  ' * len(section)}{_key(key)}: {_scalar(value)}")
        return lines


def candidates(service: Service) -> list[Candidate]:
    """Every combination of the values to try, less the current one."""
    if not service.tune:
        return []
    for name in service.tune.env:
        if isinstance(service.env.get(name), Secret):
            raise SettingError("this is a secret, which is not tuned.", "tune", "env", name)
    choices = service.tune.choices
    found: list[Candidate] = []
    for values in product(*choices.values()):
        settings = _changes(service, dict(zip(choices, values, strict=True)))
        if settings and Candidate(settings) not in found:
            found.append(Candidate(settings))
    return found


def _changes(service: Service, settings: Settings) -> Settings:
    """The workload is each replica's, so it changes with their number to load the host the same."""
    changes = {keys: value for keys, value in settings.items() if _current(service, keys) != value}
    if replicas := changes.get(("replicas",)):
        for key in ("concurrency", "requests"):
            if each := getattr(service.workload, key):
                changes["workload", key] = math.ceil(each * service.replicas / replicas)
    return changes


def _current(service: Service, keys: tuple[str, ...]) -> Any:
    """A key that its section lacks gives `...`, which equals no setting, not even null."""
    value = getattr(service, keys[0])
    return value.get(keys[1], ...) if keys[1:] else value


def _key(name: str) -> str:
    return name.removeprefix("--")


def _scalar(value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"-?\w[\w./+-]*", value)
    if is_plain and value.lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class TrialSpec(ReleaseSpec):
    """Run like a batch: it starts neither at boot nor again after an exit."""

    def manifest(self) -> Manifest:
        return super().manifest() | {"batch": True, "trial": True}


def trial_of(
    current: ReleaseSpec, candidate: Candidate, neighbours: Mapping[str, Service], host: Survey
) -> TrialSpec:
    """On the cards that `serve` would give it. Raises SettingError if it cannot run."""
    name, service = current.name, candidate.applied_to(current.service)
    left_over = host.service(name + TUNE_SUFFIX)
    if left_over.current and not left_over.is_batch:
        raise SettingError(f'it needs the name "{name}{TUNE_SUFFIX}", which a service has.', "tune")
    if service.workload.concurrency > 4096:
        raise SettingError("a replica would have more than 4,096 requests in flight.")
    check_service(service, current.hardware)
    held = {other: cards for other, cards in host.held_cards.items() if other != name + TUNE_SUFFIX}
    busy = set(current.hardware.busy) - all_cards(left_over.cards)
    hardware = replace(current.hardware, busy=tuple(busy))
    others = [other for other in neighbours if other != name]
    refills = (
        name in neighbours and neighbours[name].fills and ("replicas",) not in candidate.settings
    )
    placed = service.model_copy(update={"replicas": Fill(1)}) if refills else service
    cards = place({**neighbours, name: placed}, hardware, held, host.held_shares, others)[name]
    if refills:
        service = Candidate(_changes(service, {("replicas",): len(cards)})).applied_to(service)
    parts = {part.name: getattr(current, part.name) for part in fields(current)}
    parts |= {
        "name": name + TUNE_SUFFIX,
        "service": set_apart(service).model_copy(update={"bind": "127.0.0.1"}),
        "cards": cards,
    }
    trial = TrialSpec(**parts)
    check_sharing([trial])
    for port in set(trial.service.ports) & set(host.listening) - set(left_over.ports):
        raise SettingError(f"a trial needs port {port}, which is in use. Free it.", "tune")
    return trial
