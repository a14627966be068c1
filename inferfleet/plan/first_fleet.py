"""Fits a recipe to hosts that have been surveyed."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from inferfleet.accelerators import ACCELERATORS
from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL, Accelerator
from inferfleet.fleet.schema.hosts import fold_hosts
from inferfleet.plan.host.drivers import Driver
from inferfleet.plan.host.survey import Survey

CARD_KINDS = [name for name, kind in ACCELERATORS.items() if kind.vendor]

_USUAL_RECIPES = {"gaudi": "vllm-gaudi", "nvidia": "vllm-first-nvidia"}
_BIND_NOTE = (
    "    # Only clients on the host itself can connect. To serve others, add these two:\n"
    "    # bind: 0.0.0.0\n"
    "    # api_key: {env: LLM_KEY}\n"
)


@dataclass(frozen=True)
class Found:
    """A host's cards, in the fleet file's words."""

    kind: str = "cpu"
    model: str | None = None
    count: int | None = None
    driver: str | None = None

    def __str__(self) -> str:
        if not self.count:
            return "no accelerator"
        driver = f"driver {self.driver}" if self.driver else "no driver"
        return f"{self.count} x {self.model or self.kind}, {driver}"


def identify(surveys: Sequence[Survey]) -> Found:
    """From a survey for each of CARD_KINDS. Without a driver, the PCI bus tells."""
    for name, survey in zip(CARD_KINDS, surveys, strict=True):
        kind = ACCELERATORS[name]
        assert kind.vendor
        driver = Driver(kind.vendor, Accelerator(kind=name), survey)
        on_bus = (kind.vendor.models.get(one.device) for one in kind.vendor.cards(survey.system))
        names = [row.get("name") for row in driver.listed] or [one and one[0] for one in on_bus]
        if names:
            return Found(name, kind.model_of(names[0] or ""), len(names), driver.running)
    return Found()


def usual_recipe(found: Mapping[str, Found]) -> str:
    return _USUAL_RECIPES.get(_main_kind(found), "local")


def adapted(recipe: str, found: Mapping[str, Found], ssh: Mapping[str, Any]) -> str:
    """With these hosts in its groups. Those of another kind get a group that serves nothing."""
    if set(found) != {LOCAL}:
        # The demo's group is named for this machine.
        recipe = re.sub(r"(?m)^(  |    group: )here\b", r"\1pool", recipe)
        if not re.search(r"(?m)^    (bind|gateway):", recipe):
            recipe = re.sub(r"(?m)^    model: .*\n", lambda line: line[0] + _BIND_NOTE, recipe)
    groups = yaml.safe_load(recipe)["groups"]
    made_for = next(iter(groups.values())).get("accelerator", {"kind": "cpu"})
    by_kind: dict[str, list[str]] = {}
    for host, one in found.items():
        by_kind.setdefault(one.kind, []).append(host)
    # What runs on the CPU runs anywhere.
    kind = _main_kind(found) if made_for["kind"] == "cpu" else made_for["kind"]
    hosts = by_kind.pop(kind, [])
    if len(hosts) < len(groups):
        raise Failure(
            f"The recipe requires {len(groups)} or more {kind} hosts, and there are {len(hosts)}. "
            "Nothing was written. inferfleet recipes lists the others."
        )
    lines = ["groups:"]
    for index, name in enumerate(groups):
        share = hosts[index * len(hosts) // len(groups) : (index + 1) * len(hosts) // len(groups)]
        lines += _group(name, {host: found[host] for host in share}, ssh, made_for.get("driver"))
    for kind, others in by_kind.items():
        lines.append(f"  # No service runs here yet. To add one, give it group: {kind}")
        lines += _group(kind, {host: found[host] for host in others}, ssh, None)
    head = "# From a recipe, with the hosts and their hardware filled in.\nversion: 1\n\n"
    return head + "\n".join(lines) + recipe[recipe.index("\n\nservices:") :]


def named(recipe: str, folder: str, suffix: str) -> str:
    """After its folder. Many call theirs "lab", and equal names would make one fleet of two."""
    stem = "-".join(re.findall("[A-Za-z0-9]+", folder))[:40] or "fleet"
    lines = [
        "version: 1",
        "# Hosts know this fleet's services by its name. Give a copy of this file another.",
        f"name: {stem}-{suffix}",
    ]
    return re.sub("(?m)^version: 1$", "\n".join(lines), recipe, count=1)


def _main_kind(found: Mapping[str, Found]) -> str:
    """The commonest among hosts that have cards."""
    kinds = Counter(one.kind for one in found.values() if one.count)
    return max(kinds, key=kinds.__getitem__, default="cpu")


def _group(
    name: str, found: Mapping[str, Found], ssh: Mapping[str, Any], recipes_driver: str | None
) -> list[str]:
    """What its hosts do not share is left out, to be read off each."""
    values = {key: {vars(one)[key] for one in found.values()} for key in vars(Found())}
    shared = {key: next(iter(some)) for key, some in values.items() if len(some) == 1}
    accelerator, note = {key: value for key, value in shared.items() if value}, None
    # Naming a driver has it installed and held, which is for the user to choose.
    if driver := accelerator.pop("driver", None):
        note = f"They run driver {driver}. To have one installed and held, add driver: VERSION."
    elif accelerator["kind"] != "cpu" and None in values["driver"]:
        if recipes_driver and values["driver"] == {None}:
            accelerator["driver"] = recipes_driver
        else:
            note = "A driver is missing. To have one installed and held, add driver: VERSION."
    lines = [f"  {name}:", f"    hosts: {_flow([pattern for pattern, _ in fold_hosts(found)])}"]
    if ssh:
        lines.append(f"    ssh: {_flow(dict(ssh))}")
    if note:
        lines.append(f"    # {note}")
    return [*lines, f"    accelerator: {_flow(accelerator)}"]


def _flow(value: object) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": float("inf")}
    return str(yaml.safe_dump(value, default_flow_style=True, **options)).strip()
