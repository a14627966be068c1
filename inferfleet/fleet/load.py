"""Loads a fleet file, and puts file and line on whatever is wrong with it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from inferfleet.errors import Failure, KeyPath, SettingError, SettingWarning, suggest
from inferfleet.fleet.ansible.groups import Inventories
from inferfleet.fleet.configs import include_configs
from inferfleet.fleet.extends import read_fleet_document
from inferfleet.fleet.parsing.document import Document
from inferfleet.fleet.schema.groups import InventorySetting
from inferfleet.fleet.schema.spec import Fleet

M = TypeVar("M", bound=BaseModel)

DEFAULT_FLEET = "inventories/local.yaml"
# Where `init` puts a fleet of real hosts.
LAB_FLEET = "inventories/fleet.yaml"
MAX_SHOWN = 20

_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping (key: value)",
    "float": "a number",
    "int": "a whole number",
    "list": "a list, as in [one, two]",
    "model": "a mapping (key: value)",
    "path": "a path",
    "string": "text",
}


@dataclass(frozen=True)
class FleetFile:
    fleet: Fleet
    document: Document
    # About what its inventories have that is not used.
    inventory_warnings: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.document.path

    @property
    def bundle(self) -> Path:
        """Where its bundle is, if it has one."""
        return self.fleet.bundle or self.path.absolute().with_suffix(".bundle")

    @contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Turn a SettingError about something below `keys` into a Failure that names its line."""
        try:
            yield
        except SettingError as error:
            faults = [error, *error.others][:MAX_SHOWN]
            lines = (self.document.message((*keys, *one.keys), str(one)) for one in faults)
            raise Failure("\n".join(lines)) from None

    def warnings(self, service: str, warnings: Iterable[SettingWarning]) -> list[str]:
        return [
            self.document.message(("services", service, *keys), text) for keys, text in warnings
        ]


def fleet_path(given: str | None = None) -> Path:
    usual = next(filter(os.path.exists, (DEFAULT_FLEET, LAB_FLEET)), DEFAULT_FLEET)
    return Path(os.path.expanduser(given or os.environ.get("FLEET") or usual))


def load_fleet(path: Path) -> FleetFile:
    document = read_fleet_document(path)
    # Keys that start with x- only hold anchors.
    data = {key: value for key, value in document.data.items() if not key.startswith("x-")}
    include_configs(document)
    inventories = Inventories(document)
    if isinstance(groups := data.get("groups"), dict):
        data["groups"] = {
            name: _with_hosts(document, inventories, name, group) for name, group in groups.items()
        }
    fleet = validated(Fleet, document, data)
    return FleetFile(fleet, document, tuple(inventories.give_logins(fleet)))


def _with_hosts(document: Document, inventories: Inventories, name: str, group: Any) -> Any:
    """A copy, so that the document stays as it was written."""
    if not isinstance(group, dict) or group.get("inventory") is None:
        return group
    keys = ("groups", name, "inventory")
    if group.get("hosts") is not None:
        raise Failure(document.message(keys, "cannot be combined with hosts. Keep one."))
    with _faults(document, *keys):
        inventory = TypeAdapter(InventorySetting).validate_python(
            group["inventory"], context={"folder": document.path.parent}
        )
    return group | {"hosts": inventories.hosts(name, inventory)}


def validated(model: type[M], document: Document, data: object) -> M:
    with _faults(document):
        return model.model_validate(data, context={"folder": document.path.parent})


@contextmanager
def _faults(document: Document, *above: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        faults = map(describe_fault, error.errors()[:MAX_SHOWN])
        lines = (document.message((*above, *keys), text) for keys, text in faults)
        raise Failure("\n".join(lines)) from None


def describe_fault(details: ErrorDetails) -> tuple[KeyPath, str]:
    keys = tuple(key for key in details["loc"] if key != "[key]")
    kind, found, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "value_error":
        error = context["error"]
        return (*keys, *getattr(error, "keys", ())), str(error)
    if kind == "missing":
        return keys, "this key is required. Add it."
    if kind.endswith("too_short"):
        return keys, "cannot be empty."
    if kind == "literal_error":
        choices = re.findall(r"'(.*?)'", context["expected"])
        return keys, f'"{found}" is not a choice. {suggest(found, choices)}'
    if kind.endswith(("_type", "_parsing")) and (expected := _EXPECTED.get(kind.split("_")[0])):
        # Text where a collection belongs may be a pasted NAME=secret, so it is not repeated.
        hide = kind.startswith(("dict", "list", "model"))
        advice = " Put it in quotes." if kind == "string_type" and found is not None else ""
        return keys, f"expected {expected}, found {_show(found, hide)}.{advice}"
    return keys, f"{details['msg'].removeprefix('Input ')}, found {_show(found)}."


def _show(value: object, hide_text: bool = False) -> str:
    if isinstance(value, str):
        return "text" if hide_text else f'"{value[:60]}"'
    return {dict: "a mapping", list: "a list", type(None): "nothing"}.get(type(value), str(value))
