"""A service's gateway, during a rollout: set up, drained host by host, and settled."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import gevent
from gevent.lock import RLock

from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.service import lifecycle
from inferfleet.errors import Failure
from inferfleet.plan.gateway.routing import NO_KEY, Backend, Routing, server_prefix
from inferfleet.plan.host.survey import ObservedGateway, ObservedService
from inferfleet.probe.records import hosts_in
from inferfleet.probe.service import gateways
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.console import progress
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.context.survey import survey_services
from inferfleet.steps.gateway.instance import Instance, Route
from inferfleet.steps.gateway.wanted import Wanted

T = TypeVar("T")

POLL_SECONDS = 0.2


@dataclass(eq=False)
class GatewayController:
    """Where a method takes a `service`, the default is the one that the gateway is named after."""

    # The plan of the gateway's own host.
    plan: HostPlan
    name: str
    routes: dict[str, Route]
    wanted: Wanted | None
    routing: Routing = field(init=False)
    # The addresses that this run has told each service on each host to admit.
    _admitted: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    _changing: RLock = field(default_factory=RLock)

    def __post_init__(self) -> None:
        self.routing = self._opening()

    @cached_property
    def instances(self) -> list[Instance]:
        """Those that this run can reach."""
        return [Instance(self.plan, self.name, self.routes)]

    @cached_property
    def served(self) -> dict[str, list[str]]:
        """For each of its services in this run, the hosts that may be sent requests."""
        return {self.name: list(self.routes)}

    @property
    def plans(self) -> list[HostPlan]:
        return [instance.plan for instance in self.instances]

    @property
    def seen(self) -> ObservedGateway:
        return self.instances[0].seen

    @property
    def record(self) -> Routing | None:
        """The routing as the survey found it."""
        return None if self.seen.is_shared else self.seen.record

    @property
    def faults(self) -> list[str]:
        return list(dict.fromkeys(one for own in self.faults_by_host().values() for one in own))

    def faults_by_host(self) -> dict[HostPlan, list[str]]:
        """How each differs from what it would be after a rollout that changes no host."""
        routing = self._settled(self._opening(), True)
        faults = {instance.plan: instance.faults(routing) for instance in self.instances}
        for instance in (one for one in self.instances if one.seen.record):
            if not all(self._is_admitted(instance, *place) for place in self._places):
                faults[instance.plan].append("the hosts admit another address")
        return {plan: own for plan, own in faults.items() if own}

    def admits_another(self, service: str, host: str) -> bool:
        """Whether the replicas admit an address that is not this gateway's."""
        return not {*self._addresses(service, host)} <= {*self._sources(host)}

    def lock(self) -> None:
        self._on_each(Instance.lock)

    def open(self) -> None:
        """Get it running, with every host that is fit to serve, and let a new key in."""
        self._let_all_through(keeps_others=True)
        known, routing = self.record.members if self.record else {}, self._opening()
        for member, backend in routing.members.items():
            if backend.admitted and backend != known.get(member):
                self._require_reach(backend)
        self._change(lambda _: routing)

    def claim(self) -> None:
        """For a run that is no rollout: take the hosts' locks, and go by the routing they have."""
        self.lock()
        for plan in self.plans:
            plan.seen.gateways = survey_services(plan).gateways
        if not self.record:
            raise Failure(OVERTAKEN)
        self.routing = self.record

    def forget(self, host: str, service: str = "") -> None:
        if (member := self._member(host, service)) in self.routing.members:
            self._change(lambda routing: routing.with_member(member, None))

    def drain(self, host: str, timeout: float, service: str = "") -> int:
        """Keep new requests from a host, wait for the others, and return how many are left."""
        member = self._member(host, service)
        if not self.routing.members.get(member):
            return 0
        if self.routing.members[member].admitted:
            self._change(lambda routing: routing.draining(member))

        def streams() -> int:
            server = server_prefix(member)
            return sum(self._on_each(lambda one: one.remote(gateways.streams)(server)))

        deadline = time.monotonic() + timeout
        with progress(f"[{host}] {service or self.name}: draining") as report:
            while (left := streams()) and time.monotonic() < deadline:
                report(f"requests left: {left}")
                gevent.sleep(POLL_SECONDS)
        return left

    def enable(self, host: str, seen: ObservedService, service: str = "") -> None:
        """Send requests to what the host runs now, if that is made to stand behind a gateway."""
        backend = self._backend(service or self.name, host, seen)
        if backend:
            self._require_reach(backend)
        self._change(lambda routing: routing.with_member(self._member(host, service), backend))

    def settle(self, has_succeeded: bool) -> None:
        run = self.plan.run
        members = {host for service in self.served for host in self.routing.hosts_of(service)}
        for host in members - run.file.fleet.hosts.keys():
            advice = f"To remove what it runs: inferfleet remove --limit {host}"
            run.warn([f"{host} has left the fleet file. {advice}"])
        self._change(lambda routing: self._settled(routing, has_succeeded))
        if has_succeeded and self.wanted:
            self._let_all_through(keeps_others=False)
            self._on_each(self._warn_of_unheard_watchdogs)

    def _warn_of_unheard_watchdogs(self, instance: Instance) -> None:
        members = {self._member(host, service): host for service, host in self._places}
        ports = {m: one.watchdog for m, one in self.routing.members.items() if m in members}
        own = {server_prefix(member): members[member] for member in ports if ports[member]}
        if own and (unheard := instance.remote(gateways.unheard_watchdogs)(list(own))):
            hosts = name_hosts(list(dict.fromkeys(own[server] for server in unheard)))
            port = next(filter(None, ports.values()))
            instance.plan.warn(
                f"The gateway of {self.name} cannot reach port {port} of {hosts}, so a watchdog "
                "there cannot keep requests from a replica. Open that port to the gateway. If you "
                "have your own haproxy.cfg.j2, add the agent checks to it."
            )

    @property
    def _places(self) -> list[tuple[str, str]]:
        return [(service, host) for service, hosts in self.served.items() for host in hosts]

    def _member(self, host: str, service: str) -> str:
        return self.routing.member_name(service or self.name, host)

    def _opening(self) -> Routing:
        run, routing = self.plan.run, self._beginning(self.wanted) if self.wanted else self.record
        assert routing, "only serve acts on a gateway that is not set up"
        for service, host in self._places:
            plan, member = run.plans[host], routing.member_name(service, host)
            seen = plan.seen.service(service)
            ranks = (one.seen.service(service) for one in plan.plans_of(hosts_in(seen.manifest)))
            if all(one.proof and one.answers for one in (seen, *ranks)):
                backend = self._backend(service, host, seen)
                known = backend if backend and self._knows(backend) else None
                routing = routing.with_member(member, known)
            elif seen.before:
                routing = routing.draining(member)
        return routing

    def _beginning(self, wanted: Wanted) -> Routing:
        """The stored routing, with what the fleet file changes at once."""
        origin = self.plan.run.origin
        routing = self.record or Routing(fleet=origin, front=wanted.front, keys=[])
        return routing.having(
            fleet=origin,
            front=routing.front if self._can_keep_front(routing) else wanted.front,
            keys=list(dict.fromkeys([*routing.keys, wanted.digest])),
        )

    def _can_keep_front(self, routing: Routing) -> bool:
        """Without its own certificate it could not start."""
        seen = (instance.seen for instance in self.instances)
        return any(one.running and routing.front.tls in (None, *one.certificates) for one in seen)

    def _settled(self, routing: Routing, has_succeeded: bool) -> Routing:
        """A new port or certificate, and the end of an old key, wait for the rollout to succeed."""
        run, fleet = self.plan.run, self.plan.run.file.fleet
        if not self.wanted:
            return routing
        if has_succeeded:
            routing = routing.having(front=self.wanted.front)
            for service in self.served:
                is_behind = service in fleet.services_behind(self.name)
                replicas = fleet.replicas_of(service) if is_behind else ()
                whole = {h for one in replicas if fleet.out.keys().isdisjoint(one) for h in one}
                # For a service that leaves, the new gateway has only this run's hosts so far.
                whole |= set() if is_behind else fleet.hosts.keys() - run.plans.keys()
                for host in routing.hosts_of(service).keys() - whole:
                    routing = routing.with_member(routing.member_name(service, host), None)
        absent = [host for host in run.hosts if host not in run.plans]
        return routing.without_old_keys(absent, self.wanted.digest)

    def _backend(self, service: str, host: str, seen: ObservedService) -> Backend | None:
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
            watchdog=self.wanted.watchdog_of(service) if self.wanted else watchdog,
        )

    @cached_property
    def _keys(self) -> dict[str, str]:
        """The engines' keys that this run has read, by digest."""
        return self.wanted.keys if self.wanted else {}

    def _knows(self, backend: Backend) -> bool:
        stored = (key for instance in self.instances for key in instance.seen.keys)
        return backend.key in (NO_KEY, *stored, *self._keys)

    def _sources(self, host: str) -> list[str]:
        return [instance.routes[host].source for instance in self.instances]

    def _addresses(self, service: str, host: str) -> list[str]:
        """Those that the survey has found the replicas to admit."""
        return self.plan.run.plans[host].seen.service(service).gateway_addresses

    def _is_admitted(self, instance: Instance, service: str, host: str) -> bool:
        is_let_in = instance.routes[host].source in self._addresses(service, host)
        return is_let_in and not self.admits_another(service, host)

    def _let_all_through(self, keeps_others: bool) -> None:
        """A gateway that is being replaced must still get through, until the rollout succeeds."""
        self.plan.run.each(lambda place: self._let_through(*place, keeps_others), self._places)

    def _let_through(self, service: str, host: str, keeps_others: bool) -> None:
        plan = self.plan.run.plans[host]
        now = self._admitted.get((service, host), self._addresses(service, host))
        addresses = list(dict.fromkeys([*(now if keeps_others else ()), *self._sources(host)]))
        if {*addresses} != {*now}:
            plan.agent.lock()
            plan.agent.remote(lifecycle.admit_gateway)(name=service, addresses=addresses)
            self._admitted[service, host] = addresses

    def _require_reach(self, backend: Backend) -> None:
        key = self._keys.get(backend.key)
        self._on_each(lambda one: one.remote(gateways.require_reach)(backend.model_dump(), key))

    def _change(self, edit: Callable[[Routing], Routing]) -> None:
        with self._changing:
            self.routing = self._write(edit(self.routing))

    def _write(self, routing: Routing) -> Routing:
        pem = self._pem(routing)
        self._on_each(lambda instance: instance.write(routing, self._keys.values(), pem))
        return routing

    def _pem(self, routing: Routing) -> str | None:
        return self.wanted.pem if self.wanted and routing.front == self.wanted.front else None

    def _on_each(self, work: Callable[[Instance], T]) -> list[T]:
        return list(map(work, self.instances))
