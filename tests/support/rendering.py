"""Renders a fleet file in this process, as `inferfleet render` does."""

from dataclasses import dataclass

import pytest
import yaml

from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure
from inferfleet.probe.layout import Layout

GAUDI = {"kind": "gaudi", "model": "gaudi2", "count": 8}
NVIDIA = {"kind": "nvidia", "model": "h100", "count": 8}
CPU = {"kind": "cpu"}


def flags_of(argv):
    """Each flag with its value, in whichever way the two were joined."""
    flags, flag = {}, None
    for word in argv:
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            assert flag not in flags
            flags[flag] = value or True
        elif flag:
            flags[flag] = word if flags[flag] is True else f"{flags[flag]} {word}"
    return flags


@dataclass
class Rendered:
    launches: list
    warnings: str
    # That of the first service.
    spec: object

    @property
    def flags(self):
        return flags_of(self.launches[0].argv)

    @property
    def env(self):
        return self.launches[0].env


class Renderer:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, engine, accelerator, version=None, **settings):
        service = {"group": "pool", "engine": engine, "model": "/models/m"}
        service |= {"runtime": {"version": version}, **settings}
        return self.services(accelerator, llm=service)

    def services(self, accelerator, **services):
        pool = {"hosts": ["a"], "accelerator": accelerator}
        return self.fleet({"groups": {"pool": pool}, "services": services})

    def fleet(self, fleet):
        path = self.folder / "fleet.yaml"
        path.write_text(fleet if isinstance(fleet, str) else yaml.dump(fleet, sort_keys=False))
        _, specs, warnings = load_offline(str(path))
        launches = [one for each in specs.values() for one in each.launches(Layout())]
        return Rendered(launches, "\n".join(warnings), next(iter(specs.values())))

    def refusal(self, *arguments, **settings):
        with pytest.raises(Failure) as caught:
            self(*arguments, **settings)
        return str(caught.value).partition("services.llm.")[2]
