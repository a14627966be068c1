"""Where each model is served, for a proxy or a client that the site puts in front."""

import ipaddress
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inferfleet.fleet import FleetFile, Secret, Service, SharedGateway
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.preview import preview
from inferfleet.plan.software.model_ids import model_ids
from inferfleet.probe.layout import WHOLE_HOST
from inferfleet.probe.service.endpoint import USUAL_BASE, authority

_MODES = {"generate": "chat", "embed": "embedding", "rerank": "rerank"}


@dataclass(frozen=True)
class Place:
    """`url` is what an OpenAI client takes as its base."""

    url: str
    key: Secret | None


@dataclass(frozen=True)
class Replica(Place):
    host: str
    replica: int


@dataclass(frozen=True)
class Endpoints:
    service: str
    task: str
    models: list[str]
    replicas: list[Replica]
    gateways: list[Place]
    # Whether any machine may connect to the replicas.
    is_open: bool
    has_gateway: bool


def needs_survey(service: Service) -> bool:
    """The fleet file does not tell its number of replicas, or its model's id."""
    return service.fills or not model_ids(service)


def endpoints(
    file: FleetFile, addresses: Mapping[str, str], surveys: Mapping[str, Survey], team: str | None
) -> Iterator[Endpoints]:
    """`addresses` are those of all hosts, and `team` is whose key a shared gateway is given."""
    fleet, first_alike = file.fleet, file.fleet.first_alike()
    for name, service in fleet.services.items():
        heads = [one[0] for one in fleet.replicas_of(name) if fleet.out.keys().isdisjoint(one)]
        if not heads:
            continue
        launch = preview(file, name, {}, None, host=first_alike[heads[0]]).usual_launches[0]
        base, models, replicas = launch.base_path or USUAL_BASE, model_ids(service), []
        for host in heads:
            ports = list(service.ports)
            if survey := surveys.get(host):
                seen, is_drained = survey.service(name), survey.drained.keys() & {name, WHOLE_HOST}
                models = models or ([seen.proof["dialect"]["model"]] if seen.proof else [])
                ports = [] if is_drained else seen.manifest.get("ports", ports)
            address = _reached_at(service.bind, addresses[host])
            replicas += [
                Replica(_url(launch.tls, address, port, base), service.api_key, host, number)
                for number, port in enumerate(ports)
            ]
        is_closed = service.gateway and not service.open_internal_ports
        is_open = not (is_closed or ipaddress.ip_address(service.bind).is_loopback)
        gateways = list(_gateways(file, name, addresses, base, team))
        yield Endpoints(
            name, service.task, models, replicas, gateways, is_open, bool(service.gateway)
        )


def _gateways(
    file: FleetFile, service: str, addresses: Mapping[str, str], base: str, team: str | None
) -> Iterator[Place]:
    if not (gateway := file.fleet.gateway_of(service)):
        return
    hosts = [addresses[host] for host in gateway.hosts if host not in file.fleet.out]
    key = file.fleet.services[service].api_key
    if isinstance(gateway, SharedGateway):
        chosen = gateway.team_for(service, team)
        if gateway.keys and not chosen:
            return
        hosts = [gateway.address] if gateway.address else hosts
        key, base = chosen.key[-1] if chosen else None, USUAL_BASE
    for host in hosts:
        address = _reached_at(gateway.bind, host)
        yield Place(_url(bool(gateway.tls), address, gateway.front_port, base), key)


def _reached_at(bind: str, host: str) -> str:
    return host if ipaddress.ip_address(bind).is_unspecified else bind


def _url(is_secure: bool, address: str, port: int, base: str) -> str:
    return f"{'https' if is_secure else 'http'}://{authority(address, port)}{base.rstrip('/')}"


def as_json(found: list[Endpoints]) -> dict[str, Any]:
    def described(place: Place) -> dict[str, Any]:
        return {
            **vars(place),
            "key": place.key and place.key.model_dump(mode="json", exclude_none=True),
        }

    services = [
        vars(one)
        | {"replicas": [*map(described, one.replicas)], "gateways": [*map(described, one.gateways)]}
        for one in found
    ]
    return {"format": 1, "services": services}


def places_for_proxy(one: Endpoints) -> list[Place]:
    """Replicas that admit only their gateway are reached through that."""
    return one.gateways if one.has_gateway and not one.is_open else [*one.replicas]


def key_variable(one: Endpoints, key: Secret) -> str:
    """LiteLLM reads keys from its environment, so a file's key needs a variable's name."""
    return key.env or "".join(c if c.isalnum() else "_" for c in f"{one.service}_api_key").upper()


def litellm_notes(found: list[Endpoints]) -> Iterator[str]:
    for one in found:
        places = places_for_proxy(one)
        if not one.models:
            yield f"{one.service} is left out, as its model's id is unknown. Run serve."
        elif not places:
            yield f"{one.service} is left out, as no replica serves or no such team may use it."
        elif not one.is_open:
            yield (
                f"the replicas of {one.service} admit only their gateway, so that is listed."
                if one.has_gateway
                else f"only its own hosts can reach {one.service}, on loopback. Set bind."
            )
        for key in {place.key for place in places if place.key and place.key.file}:
            yield f"give LiteLLM the variable {key_variable(one, key)}, with the key in {key.file}."


def as_litellm(found: list[Endpoints]) -> dict[str, Any]:
    """hosted_vllm is LiteLLM's provider for an OpenAI-style server that also reranks."""
    entries = [
        {
            "model_name": model,
            "litellm_params": {
                "model": f"hosted_vllm/{model}",
                "api_base": place.url,
                "api_key": f"os.environ/{key_variable(one, place.key)}" if place.key else "none",
            },
            "model_info": {"mode": _MODES[one.task]},
        }
        for one in found
        for model in one.models
        for place in places_for_proxy(one)
    ]
    return {"model_list": entries}
