"""A shared gateway's routing: by the request's model, with a key for each team."""

import ipaddress
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from inferfleet.fleet import SharedGateway
from inferfleet.plan.gateway.routing import Backend, Routing, Server, servers_of
from inferfleet.plan.ids import content_id
from inferfleet.plan.templates import OURS, Templates
from inferfleet.probe.files import digest_of
from inferfleet.probe.layout import GatewayFolder
from inferfleet.probe.service.endpoint import USUAL_BASE, authority
from inferfleet.probe.service.watchdog import GATEWAY_POLL_MS

SHARED_FORMAT = 2
INFERENCE_ROUTES = [
    f"/v1/{route}"
    for route in (
        *("chat/completions", "completions", "responses", "messages", "messages/count_tokens"),
        *("embeddings", "rerank", "score"),
        *("audio/transcriptions", "audio/translations", "audio/speech"),
    )
]
# HAProxy places a server on its hash ring by these bits of its id (src/lb_chash.c).
_ID_RANGE = 1 << 20


class SharedBackend(Backend):
    """One service's replicas on one host."""

    service: str
    # The names that they answer to, adapters included.
    models: list[str]
    base_path: str = USUAL_BASE
    generates: bool = True


class TeamAccess(BaseModel, defer_build=True):
    # By digest.
    keys: list[str]
    # Empty for all.
    services: list[str] = []
    concurrent: int | None = None
    requests_per_minute: int | None = None

    def may_use(self, service: str) -> bool:
        return not self.services or service in self.services


class Settings(BaseModel, defer_build=True):
    """What takes effect at the start of a rollout, and stays if that fails."""

    teams: dict[str, TeamAccess]
    affinity: bool
    max_request_mb: int
    metrics_port: int
    scrapers: list[str]

    def barred_from(self, service: str) -> list[str]:
        return [name for name, team in self.teams.items() if not team.may_use(service)]

    @property
    def metrics_bind(self) -> str:
        if any(":" in network for network in self.scrapers):
            return "::"
        return "0.0.0.0" if self.scrapers else "127.0.0.1"


def settings_of(
    gateway: SharedGateway, keys: Mapping[str, list[str]], scrapers: list[str]
) -> Settings:
    """`keys` are the teams' own, of which only the digests go to the hosts."""
    teams = {
        name: TeamAccess(
            keys=list(map(digest_of, keys[name])),
            services=team.models,
            concurrent=team.concurrent,
            requests_per_minute=team.requests_per_minute,
        )
        for name, team in gateway.keys.items()
    }
    plain = gateway.model_dump(include={"affinity", "max_request_mb", "metrics_port"})
    return Settings(teams=teams, scrapers=scrapers, **plain)


class Peer(BaseModel, defer_build=True):
    """A gateway host's place in the network of the moving address."""

    address: str
    interface: str


class Failover(BaseModel, defer_build=True):
    address: str
    peers: dict[str, Peer]


@dataclass(frozen=True)
class _Pool:
    """A service's replicas that are asked in the same way. Outside a rollout it has one."""

    name: str
    like: SharedBackend
    servers: list[Server] = field(default_factory=list)


@dataclass(frozen=True)
class _Route:
    """Models that the same pools serve."""

    name: str
    service: str
    pools: list[_Pool]
    models: list[str] = field(default_factory=list)


class SharedRouting(Routing):
    """Every host of the gateway keeps a copy. A member's name is SERVICE:HOST."""

    format: int = SHARED_FORMAT
    # Of two copies, the one with the greater serial is the later.
    serial: int = 0
    # The same for `settings` alone, which only serve changes.
    settings_serial: int = 0
    keys: list[str] = []
    settings: Settings
    failover: Failover | None = None
    members: dict[str, SharedBackend] = {}  # type: ignore[assignment]

    @property
    def ports(self) -> list[int]:
        return [self.front.port, self.settings.metrics_port]

    def member_name(self, service: str, host: str) -> str:
        return f"{service}:{host}"

    def hosts_of(self, service: str) -> dict[str, Backend]:
        own = ((name, one) for name, one in self.members.items() if one.service == service)
        return {name.removeprefix(f"{service}:"): one for name, one in own}

    def without_old_keys(self, absent: Collection[str], key: str) -> Self:
        """No client has an engine's key."""
        return self

    @property
    def services(self) -> list[str]:
        return sorted({backend.service for backend in self.members.values()})

    @property
    def models(self) -> dict[str, list[str]]:
        """Each with the services that answer to it: one, unless a rollout moves the name."""
        models: dict[str, list[str]] = {}
        for route in _routes(self._pools()):
            for model in route.models:
                models.setdefault(model, []).append(route.service)
        return models

    def files(
        self, folder: GatewayFolder, host: str, templates: Templates = OURS
    ) -> dict[str, str]:
        files = {folder.lua_file: templates.render("body.lua")}
        if self.failover and (own := self.failover.peers.get(host)):
            address, peers = self.failover.address, self.failover.peers.values()
            files[folder.keepalived_file] = templates.render(
                "keepalived.conf.j2",
                folder=folder,
                address=address,
                own=own,
                # With none, keepalived would use multicast, and meet the site's own routers.
                peers=[peer.address for peer in peers if peer != own] or ["127.0.0.1"],
                router_id=ipaddress.ip_address(address).packed[-1] or 255,
            )
            files[folder.check_file] = templates.render("can-serve.py.j2", folder=folder)
            unit = templates.render("keepalived.service.j2", folder=folder)
            files[folder.address_unit_file] = unit
        return {str(path): text for path, text in files.items()}

    def _render(self, folder: GatewayFolder, templates: Templates, **values: Any) -> str:
        pools, settings = self._pools(), self.settings
        return templates.render(
            "shared-haproxy.cfg.j2",
            folder=folder,
            front=self.front,
            listen=authority(self.front.bind, self.front.port),
            metrics=authority(settings.metrics_bind, settings.metrics_port),
            settings=settings,
            inference_routes=INFERENCE_ROUTES,
            models={model: _described(model) for model in self.models},
            listings=self._listings(),
            routes=_routes(pools),
            pools=pools,
            ids=_lasting_ids(server.name for pool in pools for server in pool.servers),
            poll=GATEWAY_POLL_MS,
            lua_id=content_id(templates.render("body.lua")),
            **values,
        )

    def _listings(self) -> list[tuple[list[str], list[dict[str, Any]]]]:
        """Each reply to /v1/models, with the teams that get it."""
        models, teams = self.models, dict[tuple[str, ...], list[str]]()
        for name, team in self.settings.teams.items():
            usable = (model for model in models if any(map(team.may_use, models[model])))
            teams.setdefault(tuple(usable), []).append(name)
        replies = (teams or {tuple(models): []}).items()
        return [(names, list(map(_described, usable))) for usable, names in replies]

    def _pools(self) -> list[_Pool]:  # type: ignore[override]
        pools: dict[str, _Pool] = {}
        for member, backend in sorted(self.members.items()):
            kind = backend.model_dump(exclude={"address", "ports", "admitted", "watchdog"})
            name = f"{backend.service}:{content_id(kind)}"
            pools.setdefault(name, _Pool(name, backend)).servers.extend(servers_of(member, backend))
        return list(pools.values())


def _routes(pools: list[_Pool]) -> list[_Route]:
    """While a rollout adds an adapter, only the replicas that have it are asked for it."""
    serving: dict[tuple[str, str], list[_Pool]] = {}
    for pool in pools:
        for model in pool.like.models:
            serving.setdefault((pool.like.service, model), []).append(pool)
    routes: dict[tuple[str, ...], _Route] = {}
    for (service, model), own in serving.items():
        route = _Route(f"{service}-{len(routes)}", service, own)
        routes.setdefault(tuple(pool.name for pool in own), route).models.append(model)
    return list(routes.values())


def _described(model: str) -> dict[str, Any]:
    return {"id": model, "object": "model", "created": 0, "owned_by": "inferfleet"}


def _lasting_ids(servers: Iterable[str]) -> dict[str, int]:
    """By name and not by place, so that a host which leaves moves no other host's conversations."""
    names: dict[int, str] = {}
    for name in servers:
        number = zlib.crc32(name.encode()) % _ID_RANGE
        while not number or number in names:
            number = (number + 1) % _ID_RANGE
        names[number] = name
    return {name: number for number, name in names.items()}


def latest(records: Iterable[Routing | None]) -> SharedRouting | None:
    if not (shared := [record for record in records if isinstance(record, SharedRouting)]):
        return None
    # A restart through a stale host must not bring a revoked key back.
    keyed = max(shared, key=lambda record: record.settings_serial)
    newest = max(shared, key=lambda record: record.serial)
    return newest.having(settings=keyed.settings, settings_serial=keyed.settings_serial)
