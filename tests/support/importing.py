"""Imports a file in this process, and renders what that gives."""

from dataclasses import dataclass

import yaml

from inferfleet.plan.importers.commands import Notes
from inferfleet.plan.importers.fleets import fleet_text
from inferfleet.plan.importers.from_file import from_file
from tests.support.rendering import Rendered, Renderer


@dataclass
class Imported(Rendered):
    text: str
    notes: str

    @property
    def services(self):
        return yaml.safe_load(self.text)["services"]

    @property
    def service(self):
        return self.services["llm"]


def import_text(folder, text, given=(), kind=None, version=None, hosts=()):
    path, notes = folder / "launch", Notes()
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    found, kind = from_file(path, dict(given), kind, version, notes)
    printed = fleet_text(found, {"hosts": hosts, "accelerator": kind}, notes)
    said = "\n".join(notes.lines()).replace(f"{folder}/", "")
    return Imported(**vars(Renderer(folder).fleet(printed)), text=printed, notes=said)
