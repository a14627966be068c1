"""What the fleet file alone shows to be wrong with its gateways."""

from collections.abc import Iterator

from inferfleet.fleet import AnyGateway, FleetFile, SharedGateway
from inferfleet.plan.gateway.routing import NO_KEY, Backend, Listener, Routing, unit_of
from inferfleet.plan.gateway.shared import Failover, Peer, SharedBackend, SharedRouting, settings_of
from inferfleet.plan.software.model_ids import id_clashes
from inferfleet.plan.templates import Templates
from inferfleet.probe.layout import Layout

_NO_FENCE = (
    "a gateway host that is down will stop this service's rollouts, as it cannot be shut out."
)


def check_gateways(file: FleetFile, templates: Templates) -> Iterator[str]:
    """Raise Failure for a fault, and yield the warnings."""
    fleet = file.fleet
    for clash in id_clashes(fleet):
        with file.at():
            raise clash
    for name, gateway in fleet.all_gateways.items():
        keys = fleet.gateway_keys(name)
        if isinstance(gateway, SharedGateway) and not gateway.keys:
            yield file.document.message(
                keys, "anyone who can reach it can use its models. Add keys."
            )
        if not isinstance(gateway, SharedGateway) and not fleet.services[name].api_key:
            yield file.document.message(
                keys, "anyone who can reach it can use the model. Set api_key."
            )
        for service in fleet.services_behind(name):
            if len(gateway.hosts) > 1 and fleet.services[service].open_internal_ports:
                yield from file.warnings(service, [(("open_internal_ports",), _NO_FENCE)])
        if templates.folder:
            _try_templates(name, gateway, templates)


def _try_templates(name: str, gateway: AnyGateway, templates: Templates) -> None:
    """So that a fault in a user's template shows before any host is touched."""
    folder, front = Layout().gateway(name), Listener(bind=gateway.bind, port=gateway.front_port)
    backend = Backend(address="127.0.0.1", ports=[8000], health_route="/health", key=NO_KEY)
    routing = Routing(fleet="", front=front, keys=[NO_KEY], members={"host": backend})
    if isinstance(gateway, SharedGateway):
        peer = Peer(address="192.0.2.1", interface="eth0")
        routing = SharedRouting(
            fleet="",
            front=front,
            settings=settings_of(gateway, {team: ["key"] for team in gateway.keys}, []),
            failover=Failover(address="192.0.2.2", peers={"host": peer}),
            members={"llm:host": SharedBackend(**dict(backend), service="llm", models=["model"])},
        )
    routing.config(folder, templates)
    routing.files(folder, "host", templates)
    unit_of(folder, templates, isinstance(gateway, SharedGateway))
