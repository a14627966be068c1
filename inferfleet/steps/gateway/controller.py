"""A service's gateway, during a rollout: set up, drained host by host, and settled."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gevent
from gevent.lock import RLock

from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.service import lifecycle
from inferfleet.agent.service.gateways import set_gateway
from inferfleet.errors import Failure
from inferfleet.plan.gateway.routing import (
    NO_KEY,
    Backend,
    Listener,
    Routing,
    server_prefix,
    unit_of,
)
from inferfleet.plan.host.survey import ObservedGateway, ObservedService
from inferfleet.probe.files import digest_of
from inferfleet.probe.layout import GatewayFolder
from inferfleet.probe.records import hosts_in
from inferfleet.probe.service import gateways
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.console import progress
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.typed import P, R, ServiceHandler, stub

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Route:
    # A host's address as the gateway reaches it, and the gateway's as that host sees it.
    address: str
    source: str


@dataclass(frozen=True)
class Wanted:
    """What the fleet file asks of a gateway. Only `serve` goes by it."""

    front: Listener
    key: str | None = field(repr=False)
    pem: str | None = field(repr=False)
    # The port of the hosts' watchdogs, unless they are turned off.
    watchdog: int | None = None

    @property
    def digest(self) -> str:
        return digest_of(self.key) if self.key else NO_KEY


@dataclass(eq=False)
class GatewayController:
    # The plan of the gateway's own host.
    plan: HostPlan
    name: str
    routes: dict[str, Route]
    wanted: Wanted | None
    routing: Routing = field(init=False)
    # The addresses that this run has told each host to admit.
    _admitted: dict[str, list[str]] = field(default_factory=dict)
    _changing: RLock = field(default_factory=RLock)

    def __post_init__(self) -> None:
        self.routing = self._opening()

    @property
    def seen(self) -> ObservedGateway:
        return self.plan.seen.gateways.get(self.name) or ObservedGateway()

    @property
    def faults(self) -> list[str]:
        """How the gateway differs from what it would be after a rollout that changes no host."""
        seen, routing, folder = self.seen, self._settled(self._opening(), True), self._folder
        if not seen.record:
            return ["it is not set up"]
        open_now = {name for name, status in seen.servers.items() if not status.startswith("MAINT")}
        is_loaded = seen.layout == seen.record.layout_id(folder, self.plan.run.templates)
        checks = {
            "it is not running": seen.running and seen.enabled,
            "its port or certificate differs": seen.record.front == routing.front,
            "it accepts other keys": seen.record.keys == routing.keys,
            "it has other replicas": seen.record.members == routing.members,
            "its files were changed": self._is_whole(seen.record),
            "HAProxy was changed while running": not seen.running
            or (is_loaded and open_now == {*seen.record.open_servers}),
            "the hosts admit another address": all(map(self._admits_it_alone, self._hosts)),
        }
        return [fault for fault, holds in checks.items() if not holds]

    def open(self) -> None:
        """Get it running, with every host that is fit to serve, and let a new key in."""
        # A gateway that is being replaced must still get through, until the rollout has succeeded.
        for plan in self._hosts:
            self._let_through(plan, plan.seen.service(self.name).gateway_addresses)
        known, routing = self.seen.record.members if self.seen.record else {}, self._opening()
        for host, backend in routing.members.items():
            if backend.admitted and backend != known.get(host):
                self._require_reach(backend)
        self._change(lambda _: routing)

    def claim(self) -> None:
        """For a run that is no rollout: take the host's lock, and go by the routing that it has."""
        self.plan.agent.lock()
        self.plan.seen.gateways = survey_services(self.plan).gateways
        if not self.seen.record:
            raise Failure(OVERTAKEN)
        self.routing = self.seen.record

    def forget(self, host: str) -> None:
        if host in self.routing.members:
            self._change(lambda routing: routing.with_member(host, None))

    def drain(self, host: str, timeout: float) -> int:
        """Keep new requests from a host, wait for the others, and return how many are left."""
        if not self.routing.members.get(host):
            return 0
        if self.routing.members[host].admitted:
            self._change(lambda routing: routing.draining(host))
        deadline, server = time.monotonic() + timeout, server_prefix(host)
        with progress(f"[{host}] {self.name}: draining") as report:
            streams = self._remote(gateways.streams)
            while (left := streams(server)) and time.monotonic() < deadline:
                report(f"requests left: {left}")
                gevent.sleep(POLL_SECONDS)
        return int(left)

    def enable(self, host: str, seen: ObservedService) -> None:
        """Send requests to what the host runs now, if that is made to stand behind a gateway."""
        backend = self._backend(host, seen)
        if backend:
            self._require_reach(backend)
        self._change(lambda routing: routing.with_member(host, backend))

    def settle(self, has_succeeded: bool) -> None:
        run = self.plan.run
        for host in self.routing.members.keys() - run.file.fleet.hosts.keys():
            advice = f"To remove what it runs: inferfleet remove --limit {host}"
            run.warn([f"{host} has left the fleet file. {advice}"])
        self._change(lambda routing: self._settled(routing, has_succeeded))
        if has_succeeded and self.wanted:
            for plan in self._hosts:
                self._let_through(plan, [])
            self._warn_of_unheard_watchdogs(self.wanted.watchdog)

    def _warn_of_unheard_watchdogs(self, port: int | None) -> None:
        own = [server_prefix(host) for host in self.routes if port]
        if own and (unheard := self._remote(gateways.unheard_watchdogs)(own)):
            hosts = name_hosts([host for host in self.routes if server_prefix(host) in unheard])
            self.plan.warn(
                f"The gateway of {self.name} cannot reach port {port} of {hosts}, so a watchdog "
                "there cannot keep requests from a replica. Open that port to the gateway. If you "
                "have your own haproxy.cfg.j2, add the agent checks to it."
            )

    @property
    def _folder(self) -> GatewayFolder:
        return self.plan.seen.layout.gateway(self.name)

    @property
    def _hosts(self) -> list[HostPlan]:
        return [self.plan.run.plans[host] for host in self.routes]

    def _opening(self) -> Routing:
        run, routing, wanted = self.plan.run, self.seen.record, self.wanted
        if wanted:
            routing = routing or Routing(fleet=run.origin, front=wanted.front, keys=[])
            # Without its own certificate it could not start.
            is_usable = self.seen.running and routing.front.tls in (None, *self.seen.certificates)
            routing = routing.having(
                fleet=run.origin,
                front=routing.front if is_usable else wanted.front,
                keys=list(dict.fromkeys([*routing.keys, wanted.digest])),
            )
        assert routing, "only serve acts on a gateway that is not set up"
        for plan in self._hosts:
            host, seen = plan.host.name, plan.seen.service(self.name)
            ranks = (one.seen.service(self.name) for one in plan.plans_of(hosts_in(seen.manifest)))
            if all(one.proof and one.answers for one in (seen, *ranks)):
                backend = self._backend(host, seen)
                known = backend if backend and self._knows(backend) else None
                routing = routing.with_member(host, known)
            elif seen.before:
                routing = routing.draining(host)
        return routing

    def _settled(self, routing: Routing, has_succeeded: bool) -> Routing:
        """A new port or certificate, and the end of an old key, wait for the rollout to succeed."""
        run = self.plan.run
        if not self.wanted:
            return routing
        if has_succeeded:
            whole = filter(
                run.file.fleet.out.keys().isdisjoint, run.file.fleet.replicas_of(self.name)
            )
            hosts = {host for replica in whole for host in replica}
            members = {host: one for host, one in routing.members.items() if host in hosts}
            routing = routing.having(front=self.wanted.front, members=members)
        absent = [host for host in run.hosts if host not in run.plans]
        return routing.without_old_keys(absent, self.wanted.digest)

    def _backend(self, host: str, seen: ObservedService) -> Backend | None:
        manifest = seen.manifest
        if not manifest.get("gateway"):
            return None
        watchdog = seen.watchdog.get("port") if seen.watchdog.get("timeout") else None
        return Backend(
            address=self.routes[host].address,
            ports=manifest["ports"],
            health_route=manifest["health_route"],
            key=seen.secrets.get(manifest["key_variable"], NO_KEY),
            tls=manifest.get("tls", False),
            watchdog=self.wanted.watchdog if self.wanted else watchdog,
        )

    def _knows(self, backend: Backend) -> bool:
        return backend.key in (NO_KEY, *self.seen.keys, self.wanted and self.wanted.digest)

    def _is_whole(self, routing: Routing) -> bool:
        seen, files = self.seen, self._files(routing)
        has_files = (seen.config, seen.unit) == (files["config"], files["unit"])
        has_keys = all(one.key in (NO_KEY, *seen.keys) for one in routing.members.values())
        return has_files and has_keys and routing.front.tls in (None, *seen.certificates)

    def _admits_it_alone(self, plan: HostPlan) -> bool:
        admitted = plan.seen.service(self.name).gateway_addresses
        return admitted == [self.routes[plan.host.name].source]

    def _let_through(self, plan: HostPlan, others: list[str]) -> None:
        """Have the host admit this gateway and `others`, and nobody else."""
        host = plan.host.name
        addresses = list(dict.fromkeys([*others, self.routes[host].source]))
        if addresses != self._admitted.get(host, plan.seen.service(self.name).gateway_addresses):
            plan.agent.lock()
            plan.agent.remote(lifecycle.admit_gateway)(name=self.name, addresses=addresses)
            self._admitted[host] = addresses

    def _require_reach(self, backend: Backend) -> None:
        key = self.wanted.key if self.wanted else None
        self._remote(gateways.require_reach)(backend.model_dump(), key)

    def _change(self, edit: Callable[[Routing], Routing]) -> None:
        with self._changing:
            routing, wanted = edit(self.routing), self.wanted
            self._remote(set_gateway)(
                record=routing.model_dump(),
                **self._files(routing),
                open_servers=routing.open_servers,
                key=wanted.key if wanted else None,
                pem=wanted.pem if wanted and routing.front == wanted.front else None,
            )
            self.routing = routing

    def _files(self, routing: Routing) -> dict[str, str]:
        folder, templates = self._folder, self.plan.run.templates
        return {
            "config": routing.config(folder, templates),
            "unit": unit_of(folder, templates),
            "layout_id": routing.layout_id(folder, templates),
        }

    def _remote(self, handler: ServiceHandler[P, R]) -> Callable[P, R]:
        return partial(stub(handler, self._call), self.name)

    def _call(self, request: str, **arguments: Any) -> Any:
        try:
            return self.plan.agent.call(request, **arguments)
        except ConnectionLost as lost:
            # Or it would pass for the loss of the host that is being updated.
            raise Failure(f"its gateway on {self.plan.host.name} is out of reach: {lost}") from None
