"""A release: the files that start a service, named by the hash of what they hold."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self, cast

from inferfleet.accelerators import ACCELERATORS, Cards, Hardware
from inferfleet.engines import ENGINES, Engine, Launch, Placement
from inferfleet.engines.base import Rank, Toolchain
from inferfleet.engines.settings import plain_env
from inferfleet.fleet import Secret, Service
from inferfleet.plan.ids import content_id, sha256
from inferfleet.plan.software.companions import with_locations
from inferfleet.plan.software.models import Model
from inferfleet.plan.software.runtimes import Environment
from inferfleet.plan.software.shapes import Shape
from inferfleet.plan.software.wheels import read_name
from inferfleet.plan.templates import OURS, Templates
from inferfleet.probe.layout import ACCOUNT, CACHES, CONTAINER_SCRIPT, Layout, image_tag
from inferfleet.probe.records import Manifest

RELEASE_FORMAT = 1
# What {host} is in a release's id. No host can have this name.
ANY_HOST = "<host>"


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
class ReleaseSpec:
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
    # The program that runs its image, if it has one.
    container_engine: str = "podman"
    templates: Templates = OURS
    # By the words that name them in `args`. Of those on the host, only what an image must mount.
    companions: Mapping[str, Model] = field(default_factory=dict)
    toolchain: Toolchain = field(default_factory=Toolchain)
    rank: Rank | None = None
    # Its host's name in the fleet file, if the service may have a use for that.
    host: str = ANY_HOST

    def on_cards(self, hardware: Hardware, cards: tuple[Cards, ...]) -> Self:
        """With a replica for each group of `cards`, and the hardware as those cards see it."""
        own = hardware.seen_from({card for replica in cards for card in replica})
        return replace(self, service=self.service.on_cards(len(cards)), hardware=own, cards=cards)

    @property
    def engine(self) -> Engine:
        return ENGINES[self.service.engine]

    @property
    def is_worker(self) -> bool:
        return bool(self.rank and self.rank.index)

    @property
    def opens_ports(self) -> bool:
        """Whether it listens on ports that it may pick at random."""
        return self.engine.opens_ports or self.service.spans_hosts

    @property
    def closed_ports(self) -> str | None:
        """Whether other machines are kept from its internal ports: "required" or "if possible"."""
        service = self.service
        if service.open_internal_ports or not (self.opens_ports or service.gateway):
            return None
        has_named = service.gateway or self.rank or self.usual_launches[0].internal_ports
        return "required" if has_named else "if possible"

    @cached_property
    def cache(self) -> str:
        """Named by all that would void compiled graphs, so that other releases reuse them."""
        service, hardware = self.service, self.hardware
        digests = sorted(file.digest for file in self.attachments.values())
        software = [self.environment.identity(), hardware.driver, hardware.model]
        model = [self.model.id, service.quantization, service.args.get("--dtype"), digests]
        return f"{service.engine}-{content_id([software, model, [*map(len, self.cards[:1])]])}"

    @cached_property
    def usual_launches(self) -> list[Launch]:
        """As on a systemd host, for all that does not depend on where it is installed."""
        return self.launches(Layout())

    def launches(self, layout: Layout) -> list[Launch]:
        return [
            replace(launch, argv=(*self._wrapper(replica), *launch.argv))
            for replica, launch in enumerate(self._engine_launches(layout))
        ]

    def _wrapper(self, replica: int) -> list[str]:
        return self.service.for_replica(self.host, replica).wrapper

    @property
    def wrapper_programs(self) -> list[str]:
        wrappers = filter(None, map(self._wrapper, range(self.service.replicas)))
        return sorted({words[0] for words in wrappers})

    def _engine_launches(self, layout: Layout) -> list[Launch]:
        places = {text: one.location(layout) for text, one in self._delivered.items()}
        service = with_locations(self.service, places)
        return [
            self.engine.launch(service.for_replica(self.host, n), self._placement(layout, n))
            for n in range(service.replicas)
        ]

    def companion_called(self, item: str) -> str | None:
        """The words in `args` for that item of the store of models; None for the model itself."""
        names = (text for text, one in self._delivered.items() if one.id == item != self.model.id)
        return next(names, None)

    @property
    def _delivered(self) -> dict[str, Model]:
        return {text: one for text, one in self.companions.items() if not one.folder}

    def _placement(self, layout: Layout, replica: int) -> Placement:
        installed, runtime = self.environment.installed, self.environment.location(layout)
        if installed and installed.site and self.environment.id:
            installed = replace(installed, site=f"{runtime}/{installed.site}")
        shape = self.model.shape or Shape(heads=1, kv_heads=1)
        return Placement(
            model=self.model.location(layout),
            port=self.service.ports[replica],
            hardware=self.hardware,
            cards=self.cards[replica] if self.cards else (),
            installed=installed,
            work=str(layout.service(self.name).work(replica)),
            cache=str(layout.stored(CACHES, self.cache)),
            context=shape.context,
            is_quantized=shape.is_quantized,
            model_type=shape.model_type,
            cuda=self.environment.cuda,
            toolchain=self.toolchain,
            rank=self.rank,
        )

    def release(self, layout: Layout) -> Release:
        if layout not in self._releases:
            self._releases[layout] = Release(self._release_id, self._files(layout))
        return self._releases[layout]

    @cached_property
    def _releases(self) -> dict[Layout, Release]:
        return {}

    @cached_property
    def _release_id(self) -> str:
        # Hashed as if in the usual place and on the first cards, so that equal hosts share an id.
        usual = replace(
            self,
            hardware=Hardware(self.hardware.kind, capability=self.hardware.capability),
            cards=tuple(tuple(range(len(cards))) for cards in self.cards),
            container_engine="podman",
            host=ANY_HOST,
        )
        if not self.rank:
            return usual._files_id()
        # All ranks share an id too, which holds the files of a head and of a worker.
        hosts = tuple(f"rank{index}" for index in range(len(self.rank.hosts)))
        return content_id([replace(usual, rank=Rank.unseen(n, hosts))._files_id() for n in (0, 1)])

    def _files_id(self) -> str:
        files = self._files(Layout()) | self._files(Layout(supervisor="supervisord"))
        return content_id({name: [file.digest, file.executable] for name, file in files.items()})

    def _files(self, layout: Layout) -> dict[str, File]:
        folder, manifest, render = layout.service(self.name), self.manifest(), self.templates.render
        variable, taker = self.engine.key_variable, self.service.api_key and self.engine.key_taker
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
                hidden_key=taker and variable,
                profiles=self._profiles,
                setup=self._image_setup,
            )
            files[f"launch-{replica}.sh"] = text_file(script, executable=True)
            if "closed_ports" in manifest and layout.supervisor == "systemd":
                ports = {"api_port": self.service.ports[replica], "ports": launch.internal_ports}
                ports |= {
                    "gateway": "gateway" in manifest,
                    "random": self.opens_ports,
                    "rank": self.rank,
                }
                rules = render("close-ports.sh.j2", service=folder, replica=replica, **ports)
                files[f"close-ports-{replica}.sh"] = text_file(rules, executable=True)
        if taker:
            shim = render("hide-key.sh.j2", program=taker, variable=variable)
            files[f"shims/{taker}"] = text_file(shim, executable=True)
        if self.environment.image:
            files[CONTAINER_SCRIPT] = text_file(self._container_script(layout), executable=True)
        return files | {f"files/{name}": file for name, file in self.attachments.items()}

    @property
    def _profiles(self) -> str | None:
        return ACCELERATORS[self.hardware.kind].profiles if self.cards else None

    @property
    def _image_setup(self) -> str | None:
        return self.engine.image_setup if self.environment.image else None

    def _container_script(self, layout: Layout) -> str:
        volumes = self.service.runtime.volumes
        # Two mounts at one path are an error to Docker and Podman.
        taken = {volume.target for volume in volumes}
        return self.templates.render(
            "container.sh.j2",
            service=layout.service(self.name),
            engine=self.container_engine,
            image=image_tag(self.environment.image or ""),
            account=None if self.engine.image_needs_root or self.service.runtime.root else ACCOUNT,
            kind=self.hardware.kind if self.cards else "cpu",
            manifest=self.manifest(),
            readable=[path for path in self.readable(layout) if path not in taken],
            volumes=volumes,
            cache=self.manifest().get("cache") and layout.stored(CACHES, self.cache),
        )

    def readable(self, layout: Layout) -> list[str]:
        """What a container is given to read, beside its release."""

        def mounted(model: Model) -> str:
            return model.mounted or str(layout.stored("models", model.id))

        paths = [*filter(None, [mounted(self.model), self.environment.location(layout)])]
        models, own = [self.model, *self.companions.values()], str(layout.service(self.name).path)
        for path in (path for model in models for path in (mounted(model), *model.linked)):
            if not any(map(Path(path).is_relative_to, [*paths, own])):
                paths.append(path)
        return paths

    def trial(self, layout: Layout) -> str:
        """A script that fails if the runtime cannot start the engine. It loads no model."""
        pin, wheels = self.environment.pin, self.engine.wheels
        named = [read_name(wheel.name)[0] for wheel in pin.wheels] if pin else []
        return self.templates.render(
            "trial.sh.j2",
            profiles=self._profiles,
            setup=self._image_setup,
            env=plain_env({}, self.service.for_replica(self.host)),
            runtime=self.environment.location(layout),
            program=self._engine_launches(layout)[0].argv[0],
            modules=wheels.imports if wheels else (),
            packages=() if wheels else named,
            version_query=self.engine.version_query,
        )

    def wrapper_search(self, layout: Layout) -> str:
        """A script that prints the wrapper's programs that the launch would not find."""
        return self.templates.render(
            "wrapper.sh.j2",
            **dict.fromkeys(("modules", "packages", "version_query")),
            profiles=self._profiles,
            setup=self._image_setup,
            env=self.launches(layout)[0].env,
            runtime=self.environment.location(layout),
            program="/bin/sh",
            wrappers=[one for one in self.wrapper_programs if not is_in_work_folder(one)],
        )

    def all_reduce(self, layout: Layout, port: int, mebibytes: int) -> str:
        """A script that times one between the ranks' first cards, on the launch's network."""
        return self.templates.render(
            "all-reduce.sh.j2",
            **dict.fromkeys(("modules", "packages", "version_query")),
            profiles=self._profiles,
            setup=self._image_setup,
            env=self.launches(layout)[0].env,
            runtime=self.environment.location(layout),
            program="python3",
            kind=self.hardware.kind,
            rank=self.rank,
            port=port,
            mebibytes=mebibytes,
        )

    def _secret_names(self) -> list[str]:
        names = [name for name, value in self.service.env.items() if isinstance(value, Secret)]
        return sorted([*names, self.engine.key_variable] if self.service.api_key else names)

    def manifest(self) -> Manifest:
        launches = self.usual_launches
        first, runtime = launches[0], self.environment.identity()
        # Keys that say nothing are left out, so that a new one changes no release's id.
        optional: Manifest = {
            "cards": [list(cards) for cards in self.cards],
            "card_share": self.service.card_share,
            "internal_ports": [port for one in launches for port in one.internal_ports.values()],
            "closed_ports": self.closed_ports,
            "gateway": bool(self.service.gateway) and not self.is_worker,
            "companions": {text: one.recorded() for text, one in self._delivered.items()},
            "volumes": [volume.source for volume in self.service.runtime.volumes],
            "host": self.host if self.service.names_host else None,
            "tls": first.tls,
            "base_path": first.base_path or "",
            "cache": self.cache
            if any(self.cache in value for value in first.env.values())
            else None,
            "log_folder": self.engine.log_folder,
            "logs": list(self.engine.logs),
            # The engine writes its scales beside the FP8 measurements.
            "copies_files": bool(first.needs and first.needs.quant_config),
        }
        if rank := self.rank:
            hosts, addresses = list(rank.hosts), list(rank.addresses)
            optional["rank"] = {"index": rank.index, "hosts": hosts, "addresses": addresses}
        required: Manifest = {
            "format": RELEASE_FORMAT,
            "service": self.name,
            "engine": self.service.engine,
            "runtime": {key: one for key, one in runtime.items() if one or key != "installed"},
            "model": self.model.recorded(),
            "bind": self.service.bind,
            "ports": list(self.service.ports),
            "health_route": first.health_route or self.engine.health_route,
            "key_variable": self.engine.key_variable,
        }
        return required | cast(Manifest, {key: value for key, value in optional.items() if value})


def is_in_work_folder(program: str) -> bool:
    return "/" in program and not program.startswith("/")


def text_file(text: str, executable: bool = False) -> File:
    content = text.encode(errors="surrogateescape")
    return File(content, sha256(content), executable)
