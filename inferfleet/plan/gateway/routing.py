"""What a gateway lets in and where it sends it, and the HAProxy configuration that says so."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel

from inferfleet.plan.ids import content_id
from inferfleet.plan.templates import OURS, Templates
from inferfleet.probe.layout import GatewayFolder
from inferfleet.probe.service.endpoint import authority
from inferfleet.probe.service.watchdog import GATEWAY_POLL_MS

ROUTING_FORMAT = 1
# Keys are named by their digests, and this stands for none.
NO_KEY = ""


class Listener(BaseModel, defer_build=True):
    bind: str
    port: int
    # Names the certificate and its key.
    tls: str | None = None


class Backend(BaseModel, defer_build=True):
    """One host's replicas."""

    address: str
    ports: list[int]
    health_route: str
    key: str
    admitted: bool = True
    tls: bool = False
    # The port of the host's watchdog, which may keep a replica out.
    watchdog: int | None = None


@dataclass(frozen=True)
class Server:
    name: str
    address: str
    is_open: bool
    replica: int = 0
    watchdog: int | None = None


@dataclass(frozen=True)
class _Pool:
    """Replicas that are asked in the same way. Outside a rollout there is one."""

    key: str
    health_route: str
    tls: bool
    servers: list[Server] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"replicas-{content_id([self.key, self.health_route])}{'-tls' if self.tls else ''}"

    @property
    def open(self) -> int:
        return sum(server.is_open for server in self.servers)


class Routing(BaseModel, defer_build=True):
    """Kept on the gateway's host, so that a run on some of the hosts leaves the others in place."""

    format: int = ROUTING_FORMAT
    # Its owner: a fleet's name, or the path of a fleet file that has none.
    fleet: str
    front: Listener
    # The API keys that clients may present.
    keys: list[str]
    members: dict[str, Backend] = {}

    @property
    def ports(self) -> list[int]:
        return [self.front.port]

    def member_name(self, service: str, host: str) -> str:
        """Its key in `members`."""
        return host

    def hosts_of(self, service: str) -> dict[str, Backend]:
        return self.members

    def having(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_member(self, host: str, member: Backend | None) -> Self:
        members = {**self.members, host: member}
        return self.having(members={name: one for name, one in members.items() if one})

    def draining(self, host: str) -> Self:
        backend = self.members.get(host)
        return self.with_member(host, backend and backend.model_copy(update={"admitted": False}))

    def without_old_keys(self, absent: Collection[str], key: str) -> Self:
        """A key is accepted while a host serves with it. One that cannot be reached has no say."""
        serving = (one for host, one in self.members.items() if one.admitted and host not in absent)
        used = {backend.key for backend in serving}
        return self.having(keys=[one for one in self.keys if one in used] or [key])

    @property
    def open_servers(self) -> list[str]:
        pools = self._pools()
        return [f"{pool.name}/{one.name}" for pool in pools for one in pool.servers if one.is_open]

    def layout_id(self, folder: GatewayFolder, templates: Templates = OURS) -> str:
        """A hash of all that requires a reload. Draining a replica does not."""
        return content_id(self._render(folder, templates, layout_id="", marks_drained=False))

    def config(self, folder: GatewayFolder, templates: Templates = OURS) -> str:
        layout_id = self.layout_id(folder, templates)
        return self._render(folder, templates, layout_id=layout_id, marks_drained=True)

    def files(
        self, folder: GatewayFolder, host: str, templates: Templates = OURS
    ) -> dict[str, str]:
        """What that host of the gateway needs beside the configuration and the unit, by path."""
        return {}

    def _render(self, folder: GatewayFolder, templates: Templates, **values: Any) -> str:
        listen = authority(self.front.bind, self.front.port)
        values |= {"front": self.front, "listen": listen, "keys": self.keys, "pools": self._pools()}
        return templates.render("haproxy.cfg.j2", folder=folder, poll=GATEWAY_POLL_MS, **values)

    def _pools(self) -> list[_Pool]:
        pools: dict[tuple[str, str, bool], _Pool] = {}
        for host, backend in sorted(self.members.items()):
            kind = (backend.key, backend.health_route, backend.tls)
            pool = pools.setdefault(kind, _Pool(*kind))
            pool.servers.extend(servers_of(host, backend))
        return list(pools.values())


def servers_of(member: str, backend: Backend) -> Iterator[Server]:
    for replica, port in enumerate(backend.ports):
        name, address = f"{server_prefix(member)}{port}", authority(backend.address, port)
        yield Server(name, address, backend.admitted, replica, backend.watchdog)


def server_prefix(host: str) -> str:
    """How the names of a host's replicas begin, in HAProxy."""
    return f"{host.replace('@', '')}:"


def unit_of(folder: GatewayFolder, templates: Templates = OURS, is_shared: bool = False) -> str:
    return templates.render("gateway.service.j2", folder=folder, is_shared=is_shared)
