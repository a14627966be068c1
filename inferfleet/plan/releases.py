"""A release: the files that start a service, named by the hash of what they hold."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from inferfleet.accelerators import ACCELERATORS, Cards, Hardware
from inferfleet.engines import ENGINES, Engine, Launch, Placement
from inferfleet.fleet import Secret, Service
from inferfleet.plan.ids import content_id, sha256
from inferfleet.plan.models import Model
from inferfleet.plan.runtimes import Environment
from inferfleet.plan.templates import render
from inferfleet.probe.layout import ACCOUNT, CACHES, Layout

RELEASE_FORMAT = 1


@dataclass(frozen=True)
class File:
    content: bytes | Path
    digest: str
    executable: bool = False


@dataclass(frozen=True)
class Release:
    id: str
    files: Mapping[str, File]


@dataclass(frozen=True)
class Blueprint:
    """All that a release is made from, except where it will be installed."""

    name: str
    service: Service
    hardware: Hardware
    environment: Environment
    model: Model
    # The service's `files`, by their names in the working folder.
    attachments: Mapping[str, File]
    # Each replica's cards; empty for a service that uses none.
    cards: tuple[Cards, ...] = ()

    @property
    def engine(self) -> Engine:
        return ENGINES[self.service.engine]

    @property
    def closed_ports(self) -> str | None:
        """Whether other machines are kept from its internal ports: "required" or "if possible"."""
        if self.service.open_internal_ports or not self.engine.opens_ports:
            return None
        return "required" if self.usual_launches[0].internal_ports else "if possible"

    @cached_property
    def cache(self) -> str:
        """Named by all that would void compiled graphs, so that other releases reuse them."""
        service, hardware = self.service, self.hardware
        digests = sorted(file.digest for file in self.attachments.values())
        software = [asdict(self.environment), hardware.driver, hardware.model]
        model = [self.model.id, service.quantization, service.args.get("--dtype"), digests]
        return f"{service.engine}-{content_id([software, model, [*map(len, self.cards[:1])]])}"

    @cached_property
    def usual_launches(self) -> list[Launch]:
        """As on a systemd host, for all that does not depend on where it is installed."""
        return self.launches(Layout())

    def launches(self, layout: Layout) -> list[Launch]:
        return [
            self.engine.launch(self.service, self._placement(layout, replica))
            for replica in range(self.service.replicas)
        ]

    def _placement(self, layout: Layout, replica: int) -> Placement:
        return Placement(
            model=self.model.location(layout),
            port=self.service.ports[replica],
            hardware=self.hardware,
            cards=self.cards[replica] if self.cards else (),
            installed=self.environment.installed,
            work=str(layout.service(self.name).work(replica)),
            cache=str(layout.stored(CACHES, self.cache)),
            context=self.model.shape.context if self.model.shape else None,
        )

    def release(self, layout: Layout) -> Release:
        # Hashed as if in the usual place and on the first cards, so that equal hosts share an id.
        usual = replace(
            self,
            hardware=Hardware(self.hardware.kind),
            cards=tuple(tuple(range(len(cards))) for cards in self.cards),
        )
        neutral = usual._files(Layout()) | usual._files(Layout(supervisor="supervisord"))
        contents = {name: [file.digest, file.executable] for name, file in neutral.items()}
        return Release(content_id(contents), self._files(layout))

    def _files(self, layout: Layout) -> dict[str, File]:
        folder, manifest = layout.service(self.name), self.manifest()
        supervision = "unit.service" if layout.supervisor == "systemd" else "supervisord.conf"
        unit = render(f"{supervision}.j2", service=folder, account=ACCOUNT, manifest=manifest)
        files = {
            "release.json": text_file(json.dumps(manifest, indent=2) + "\n"),
            supervision: text_file(unit),
        }
        for replica, launch in enumerate(self.launches(layout)):
            script = render(
                "launch.sh.j2",
                service=folder,
                replica=replica,
                launch=launch,
                runtime=self.environment.location(layout),
                secrets=self._secret_names(),
                profiles=self.cards and ACCELERATORS[self.hardware.kind].profiles,
            )
            files[f"launch-{replica}.sh"] = text_file(script, executable=True)
            if "closed_ports" in manifest and layout.supervisor == "systemd":
                ports = {"api_port": self.service.ports[replica], "ports": launch.internal_ports}
                rules = render("close-ports.sh.j2", service=folder, replica=replica, **ports)
                files[f"close-ports-{replica}.sh"] = text_file(rules, executable=True)
        return files | {f"files/{name}": file for name, file in self.attachments.items()}

    def _secret_names(self) -> list[str]:
        names = [name for name, value in self.service.env.items() if isinstance(value, Secret)]
        return sorted([*names, self.engine.key_variable] if self.service.api_key else names)

    def manifest(self) -> dict[str, Any]:
        launches = self.usual_launches
        first = launches[0]
        # Keys that say nothing are left out, so that a new one changes no release's id.
        optional = {
            "cards": [list(cards) for cards in self.cards],
            "internal_ports": [port for one in launches for port in one.internal_ports.values()],
            "closed_ports": self.closed_ports,
            "cache": any(self.cache in value for value in first.env.values()) and self.cache,
            "log_folder": self.engine.log_folder,
            "logs": list(self.engine.logs),
            # The engine writes its scales beside the FP8 measurements.
            "copies_files": bool(first.needs and first.needs.quant_config),
        }
        return {
            "format": RELEASE_FORMAT,
            "service": self.name,
            "engine": self.service.engine,
            "runtime": _fields(self.environment, optional="installed"),
            "model": _fields(self.model, optional="shape"),
            "bind": self.service.bind,
            "ports": list(self.service.ports),
            "health_route": first.health_route or self.engine.health_route,
            "key_variable": self.engine.key_variable,
            **{key: value for key, value in optional.items() if value},
        }


def _fields(value: Environment | Model, optional: str) -> dict[str, Any]:
    return {key: item for key, item in asdict(value).items() if item or key != optional}


def text_file(text: str, executable: bool = False) -> File:
    content = text.encode(errors="surrogateescape")
    return File(content, sha256(content), executable)
