"""A gateway's HAProxy on one of its hosts."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from inferfleet.agent.service.gateways import set_gateway
from inferfleet.errors import Failure
from inferfleet.plan.gateway.routing import NO_KEY, Routing, unit_of
from inferfleet.plan.gateway.shared import SharedRouting
from inferfleet.plan.host.survey import ObservedGateway
from inferfleet.probe.layout import GatewayFolder
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.rpc.typed import P, R, ServiceHandler, stub


class OutOfReach(Failure):
    """Unlike ConnectionLost, it does not pass for the loss of the host that is being updated."""


@dataclass(frozen=True)
class Route:
    # A host's address as the gateway reaches it, and the gateway's as that host sees it.
    address: str
    source: str


@dataclass(eq=False)
class Instance:
    plan: HostPlan
    name: str
    routes: dict[str, Route]

    @property
    def seen(self) -> ObservedGateway:
        return self.plan.seen.gateways.get(self.name) or ObservedGateway()

    def faults(self, routing: Routing) -> list[str]:
        """How it differs from `routing`."""
        seen, record = self.seen, self.seen.record
        if not record or type(record) is not type(routing):
            return ["it is not set up"]
        open_now = {name for name, status in seen.servers.items() if not status.startswith("MAINT")}
        is_loaded = seen.layout == record.layout_id(self._folder, self.plan.run.templates)
        checks = {
            "it is not running": seen.running and seen.enabled,
            "its port or certificate differs": record.front == routing.front,
            "it accepts other keys": record.keys == routing.keys,
            "it has other replicas": record.members == routing.members,
        }
        if isinstance(record, SharedRouting) and isinstance(routing, SharedRouting):
            checks |= {
                "it has other teams, keys or limits": record.settings.teams
                == routing.settings.teams,
                "it has other settings": record.settings == routing.settings,
                "its address or its hosts differ": record.failover == routing.failover,
                "keepalived is not running": seen.keepalived_runs or not routing.failover,
            }
        checks |= {
            "its files were changed": self._is_whole(record),
            "HAProxy was changed while running": not seen.running
            or (is_loaded and open_now == {*record.open_servers}),
        }
        return [fault for fault, holds in checks.items() if not holds]

    def write(self, routing: Routing, keys: Collection[str], pem: str | None) -> None:
        self.remote(set_gateway)(
            record=routing.model_dump(),
            config=routing.config(self._folder, self.plan.run.templates),
            unit=self._unit(routing),
            layout_id=routing.layout_id(self._folder, self.plan.run.templates),
            open_servers=routing.open_servers,
            key=None,
            pem=pem,
            more_keys=list(keys),
            files=self._files(routing),
        )

    def remote(self, handler: ServiceHandler[P, R]) -> Callable[P, R]:
        return partial(stub(handler, self.call), self.name)

    def call(self, request: str, **arguments: Any) -> Any:
        with self._reaching():
            return self.plan.agent.call(request, **arguments)

    def lock(self) -> None:
        with self._reaching():
            self.plan.agent.lock()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except ConnectionLost as lost:
            message = f"its gateway on {self.plan.host.name} is out of reach: {lost}"
            raise OutOfReach(message) from None

    @property
    def _folder(self) -> GatewayFolder:
        return self.plan.seen.layout.gateway(self.name)

    def _unit(self, routing: Routing) -> str:
        return unit_of(self._folder, self.plan.run.templates, isinstance(routing, SharedRouting))

    def _files(self, routing: Routing) -> dict[str, str]:
        return routing.files(self._folder, self.plan.host.name, self.plan.run.templates)

    def _is_whole(self, routing: Routing) -> bool:
        seen, config = self.seen, routing.config(self._folder, self.plan.run.templates)
        wanted = (config, self._unit(routing), self._files(routing))
        has_keys = all(one.key in (NO_KEY, *seen.keys) for one in routing.members.values())
        has_certificate = routing.front.tls in (None, *seen.certificates)
        return (seen.config, seen.unit, seen.files) == wanted and has_keys and has_certificate
