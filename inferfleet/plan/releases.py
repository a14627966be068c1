"""A release: the files that start a service, named by the hash of what they hold."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from inferfleet.accelerators import Hardware
from inferfleet.engines import ENGINES, Engine, Launch, Placement
from inferfleet.fleet import Secret, Service
from inferfleet.plan.ids import content_id, sha256
from inferfleet.plan.models import Model
from inferfleet.plan.runtimes import Environment
from inferfleet.plan.templates import render
from inferfleet.probe.layout import ACCOUNT, Layout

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

    @property
    def engine(self) -> Engine:
        return ENGINES[self.service.engine]

    def launches(self, layout: Layout) -> list[Launch]:
        model = self.model.location(layout)
        return [
            self.engine.launch(self.service, Placement(model, port, self.hardware))
            for port in self.service.ports
        ]

    def release(self, layout: Layout) -> Release:
        # Hashed as if installed in the usual place, so that equal hosts share an id.
        neutral = self._files(Layout()) | self._files(Layout(supervisor="supervisord"))
        contents = {name: [file.digest, file.executable] for name, file in neutral.items()}
        return Release(content_id(contents), self._files(layout))

    def _files(self, layout: Layout) -> dict[str, File]:
        folder = layout.service(self.name)
        supervision = "unit.service" if layout.supervisor == "systemd" else "supervisord.conf"
        files = {
            "release.json": _text(json.dumps(self.manifest(), indent=2) + "\n"),
            supervision: _text(render(f"{supervision}.j2", service=folder, account=ACCOUNT)),
        }
        for replica, launch in enumerate(self.launches(layout)):
            script = render(
                "launch.sh.j2",
                service=folder,
                replica=replica,
                launch=launch,
                runtime=self.environment.location(layout),
                secrets=self._secret_names(),
            )
            files[f"launch-{replica}.sh"] = _text(script, executable=True)
        return files | {f"files/{name}": file for name, file in self.attachments.items()}

    def _secret_names(self) -> list[str]:
        names = [name for name, value in self.service.env.items() if isinstance(value, Secret)]
        return sorted([*names, self.engine.key_variable] if self.service.api_key else names)

    def manifest(self) -> dict[str, object]:
        return {
            "format": RELEASE_FORMAT,
            "service": self.name,
            "engine": self.service.engine,
            "runtime": asdict(self.environment),
            "model": asdict(self.model),
            "bind": self.service.bind,
            "ports": list(self.service.ports),
            "health_route": self.engine.health_route,
            "key_variable": self.engine.key_variable,
        }


def _text(text: str, executable: bool = False) -> File:
    content = text.encode(errors="surrogateescape")
    return File(content, sha256(content), executable)
