"""A gateway that services share, on one host or several.

A host that misses a change has stale routing. So the replicas stop admitting its address, until a
later run has brought it up to date.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from inferfleet.errors import Failure
from inferfleet.plan.gateway.routing import Backend, Routing
from inferfleet.plan.gateway.shared import SharedBackend, SharedRouting, latest
from inferfleet.plan.host.survey import ObservedService
from inferfleet.plan.software.model_ids import model_ids
from inferfleet.probe.files import digest_of
from inferfleet.probe.llm.ready import listed_models
from inferfleet.probe.service import gateways
from inferfleet.probe.service.endpoint import TASK_APIS, USUAL_BASE
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.steps.gateway.controller import GatewayController
from inferfleet.steps.gateway.instance import Instance, OutOfReach
from inferfleet.steps.gateway.wanted import Wanted, WantedShared
from inferfleet.steps.rpc.typed import stub
from inferfleet.steps.ssh import address_of

T = TypeVar("T")

_RUN_SERVE = "Once it is back, run serve on the whole fleet."


@dataclass(eq=False, kw_only=True)
class SharedGatewayController(GatewayController):
    instances: list[Instance] = field()
    served: dict[str, list[str]] = field()
    # Its other hosts, which this run cannot change.
    absent: list[str]
    # What each service's engine has listed, by host and by the time of its start.
    _listed: dict[tuple[str, str, float | None], list[str] | None] = field(default_factory=dict)
    _borrowed_pem: str | None = None
    _is_open: bool = False

    def __post_init__(self) -> None:
        def ask(place: tuple[str, str]) -> None:
            seen = self.plan.run.plans[place[1]].seen.service(place[0])
            if seen.proof and seen.answers:
                self._backend(*place, seen)

        # All at once.
        self.plan.run.each(ask, self._places)
        super().__post_init__()

    @property
    def record(self) -> SharedRouting | None:
        return latest(instance.seen.record for instance in self.instances)

    @property
    def is_stale(self) -> bool:
        """Whether the replicas have shut out every host that answers, and one does not answer."""

        def is_shut_out(instance: Instance) -> bool:
            lists = ((host, self._addresses(service, host)) for service, host in self._places)
            return any(some and instance.routes[host].source not in some for host, some in lists)

        return bool(self.absent) and all(map(is_shut_out, self.instances))

    def admits_another(self, service: str, host: str) -> bool:
        """An absent host of its own is shut out before it matters."""
        return not self.absent and super().admits_another(service, host)

    def forget(self, host: str, service: str = "") -> None:
        """A drained service keeps its ids, so that clients get 503 and try again."""
        with self._changing:
            own, member = self.routing.hosts_of(service), self._member(host, service)
            if self.plan.run.goal == "drain" and list(own) == [host]:
                empty = own[host].model_copy(update={"ports": []})
                self._change(lambda routing: routing.with_member(member, empty))
            else:
                super().forget(host, service)

    def open(self) -> None:
        if self.absent:
            self._refuse_if_one_serves()
            self._warn_of(self.absent)
        self._is_open = True
        self._borrow_secrets()
        # First, so that the replicas never admit a host whose routing is stale.
        for instance in self.instances if self.record else ():
            if instance.seen.config and instance.seen.record != self.record:
                routing = self._opening()
                instance.write(routing, self._keys.values(), self._pem(routing))
        super().open()

    def claim(self) -> None:
        super().claim()
        self._borrow_secrets()

    def drain(self, host: str, timeout: float, service: str = "") -> int:
        left = super().drain(host, timeout, service)
        if (
            self.absent
            and (service, host) in self._places
            and host in self.routing.hosts_of(service)
        ):
            self._shut_out(service, host)
        return left

    def settle(self, has_succeeded: bool) -> None:
        super().settle(has_succeeded)
        assert isinstance(self.routing, SharedRouting)
        for model, services in self.routing.models.items():
            if len(services) > 1:
                cause = f'{" and ".join(services)} both answer to "{model}"'
                self.plan.run.warn(
                    [f"{cause}, so {services[-1]} gets its requests. Set served_name."]
                )
        for host in (host for host in self.absent if host in self.plan.run.lost):
            self.plan.run.failures.setdefault(host, f"it was lost in the rollout. {_RUN_SERVE}")

    @property
    def _places(self) -> list[tuple[str, str]]:
        """A service that is leaving stays as it is recorded, and may admit another gateway."""
        staying = self.plan.run.file.fleet.services_behind(self.name)
        return [(service, host) for service, host in super()._places if service in staying]

    def _warn_of(self, absent: list[str]) -> None:
        run, record = self.plan.run, self.record
        text = (
            f"Gateway {self.name} goes on without {name_hosts(absent)}, which keeps its old keys."
        )
        run.warn([f"{text} {_RUN_SERVE}"])

        def can_shut_out(service: str, host: str) -> bool:
            is_in_run = (service, host) in self._places and host not in absent
            return is_in_run and "closed_ports" in run.plans[host].seen.service(service).manifest

        for service in record.services if record else ():
            if hosts := [h for h in self.routing.hosts_of(service) if not can_shut_out(service, h)]:
                cause = f"This run cannot shut it out of {service} on {name_hosts(hosts)}"
                run.warn([f"{cause}, where a revoked key may still work through it."])

    def _refuse_if_one_serves(self) -> None:
        """Its clients would fail once it is shut out. That must not stand in a rollback's way."""
        run, record = self.plan.run, self.record
        admits_another = super().admits_another
        is_shut_out = not any(admits_another(*place) for place in self._places)
        if run.goal == "roll back" or is_shut_out or not record:
            return
        knock = stub(gateways.knock, self.instances[0].call)
        for host in (host for host in self.absent if host not in run.file.fleet.out):
            if knock(address_of(host), record.front.port) == "open":
                raise Failure(
                    f"{host} cannot be logged in to, but its gateway still takes requests. "
                    "Restore the login. To go on without that host, set out in its overrides."
                )

    def _shut_out(self, service: str, host: str) -> None:
        run = self.plan.run
        is_guarded = run.plans[host].seen.service(service).manifest.get("closed_ports")
        if not is_guarded and run.goal in ("serve", "restart") and not run.failures:
            raise Failure(
                f"{name_hosts(self.absent)} cannot be drained, and open_internal_ports keeps the "
                "replicas open to it. Restore that host, or take it out of the gateway's hosts."
            )
        self._let_through(service, host, keeps_others=False)

    def _let_through(self, service: str, host: str, keeps_others: bool) -> None:
        # An absent host has no route to a service that is new to this gateway.
        is_stale = self.absent and self.record and service in self.record.services
        super()._let_through(service, host, keeps_others and not is_stale)

    def _is_admitted(self, instance: Instance, service: str, host: str) -> bool:
        """A run that changes nothing leaves an absent host admitted."""
        is_enough = self.absent and instance.routes[host].source in self._addresses(service, host)
        return bool(is_enough) or super()._is_admitted(instance, service, host)

    def _beginning(self, wanted: Wanted) -> Routing:
        assert isinstance(wanted, WantedShared)
        own = {"fleet": self.plan.run.origin, "settings": wanted.settings}
        routing = self.record or SharedRouting(front=wanted.front, **own)
        if not self._can_keep_front(routing):
            routing = routing.having(front=wanted.front)
        # Like a new port, another address waits for the rollout to succeed.
        old, new = routing.failover, wanted.failover
        moves = old and not (new and new.address == old.address)
        return routing.having(failover=old if moves else new, **own)

    def _settled(self, routing: Routing, has_succeeded: bool) -> Routing:
        if has_succeeded and isinstance(self.wanted, WantedShared):
            routing = routing.having(failover=self.wanted.failover)
        return super()._settled(routing, has_succeeded)

    def _backend(self, service: str, host: str, seen: ObservedService) -> Backend | None:
        if not (backend := super()._backend(service, host, seen)):
            return None
        dialect = (seen.proof or seen.passed or {}).get("dialect", {})
        asked = [dialect.get("model"), dialect.get("extra", {}).get("model")]
        return SharedBackend(
            **dict(backend),
            service=service,
            models=self._models(service, host, seen, list(filter(None, asked))),
            base_path=seen.manifest.get("base_path", USUAL_BASE),
            generates=dialect.get("api") not in TASK_APIS.values(),
        )

    def _models(
        self, service: str, host: str, seen: ObservedService, asked: list[str]
    ) -> list[str]:
        """`asked` are the ids by which it was verified."""
        run, start = self.plan.run, (service, host, seen.started)
        if seen.manifest["engine"] == "tgi" and service in run.file.fleet.services:
            # It lists its model's path and no adapter, and answers to any name.
            return model_ids(run.file.fleet.services[service])
        if start not in self._listed:
            self._listed[start] = run.plans[host].agent.remote(listed_models)(service)
        listed, member = self._listed[start], f"{service}:{host}"
        if listed is None and self.record and member in self.record.members:
            listed = self.record.members[member].models
        return sorted({*asked, *(listed or ())})

    def _borrow_secrets(self) -> None:
        """From a host that has them, for one that has missed a change or is new."""
        if not (record := self.record):
            return
        needed = {*(one.key for one in record.members.values() if one.key), record.front.tls}
        held = {one: {None, *one.seen.keys, *one.seen.certificates} for one in self.instances}
        lender = max(held, key=lambda instance: len(needed & held[instance]))
        if any(needed & held[lender] - own for own in held.values()):
            keys, pem = lender.remote(gateways.gateway_secrets)(record.front.tls)
            self._keys.update({digest_of(key): key for key in keys})
            self._borrowed_pem = pem or None

    def _pem(self, routing: Routing) -> str | None:
        return super()._pem(routing) or (self._borrowed_pem if routing.front.tls else None)

    def _write(self, routing: Routing) -> Routing:
        assert isinstance(routing, SharedRouting)
        # By the clock too, so that the later run wins where two have each reached another host.
        serial = max(routing.serial + 1, int(time.time() * 1000))
        routing = routing.having(settings_serial=serial) if self.wanted else routing
        return super()._write(routing.having(serial=serial))

    def _on_each(self, work: Callable[[Instance], T]) -> list[T]:
        """All at once. A host that is lost is left behind, unless it is the last."""

        def attempt(instance: Instance) -> list[T]:
            try:
                return [work(instance)]
            except OutOfReach:
                if self.instances == [instance]:
                    raise
                self._leave_behind(instance)
                return []

        return [one for own in self.plan.run.each(attempt, [*self.instances]) for one in own]

    def _leave_behind(self, instance: Instance) -> None:
        if instance not in self.instances:
            return
        run, host = self.plan.run, instance.plan.host.name
        self.instances.remove(instance)
        self.absent.append(host)
        run.lost.add(host)
        self._warn_of([host])

        def shut_out(place: tuple[str, str]) -> None:
            # Each host's drain tries again, and fails if it cannot.
            with suppress(Failure):
                self._let_through(*place, keeps_others=False)

        if self._is_open:
            run.each(shut_out, [place for place in self._places if place[1] not in run.lost])
