"""Prometheus scrape targets, in the form of its file-based discovery."""

import ipaddress
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from inferfleet.errors import SettingWarning
from inferfleet.fleet import LOCAL, AnyGateway, FleetFile
from inferfleet.plan.host.survey import Survey
from inferfleet.plan.release.preview import preview
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.probe.layout import WHOLE_HOST
from inferfleet.probe.service.endpoint import authority

_OWN_PORT = "--metrics-port"
_RELAY = "Set monitoring.scrapers, and use inferfleet monitoring."


def scrape_targets(
    file: FleetFile, addresses: Mapping[str, str], surveys: Mapping[str, Survey] | None = None
) -> tuple[list[dict[str, Any]], list[str]]:
    """For the hosts of `addresses`, with warnings.

    One that is down stays in, to raise an alert. One that is drained does not.
    """
    targets, warnings = [], []
    first_alike = file.fleet.first_alike()
    for name, service in file.fleet.services.items():
        bind = ipaddress.ip_address(service.bind)
        hosts = [head for head, *_ in file.fleet.replicas_of(name) if head in addresses]
        unlike = dict.fromkeys(first_alike[host] for host in hosts)
        specs = {host: preview(file, name, {}, None, host=host) for host in unlike}
        for host in hosts:
            spec, seen = specs[first_alike[host]], (surveys or {}).get(host)
            if seen and seen.drained.keys() & {name, WHOLE_HOST}:
                continue
            if service.fills and seen and (cards := seen.service(name).cards):
                spec = replace(spec, service=service.on_cards(len(cards)), cards=cards)
            address = "127.0.0.1" if host == LOCAL else addresses[host]
            address = address if bind.is_unspecified or bind.is_loopback else service.bind
            for replica, launch in enumerate(spec.usual_launches):
                port = launch.internal_ports.get(_OWN_PORT, spec.service.ports[replica])
                labels = {"service": name, "host": host, "replica": str(replica)}
                labels["engine"] = service.engine
                if launch.tls:
                    labels["__scheme__"] = "https"
                targets.append({"targets": [authority(address, port)], "labels": labels})
        if set(hosts) - {LOCAL}:
            warnings += file.warnings(name, _obstacles(spec, file.fleet.gateway_of(name)))
    return targets, warnings


def _obstacles(spec: ReleaseSpec, gateway: AnyGateway | None) -> Iterator[SettingWarning]:
    service = spec.service
    if _OWN_PORT in spec.usual_launches[0].internal_ports:
        if not service.open_internal_ports:
            yield ("engine",), f"its metrics port is closed to Prometheus. {_RELAY}"
    elif ipaddress.ip_address(service.bind).is_loopback:
        yield ("bind",), f"Prometheus cannot reach a loopback address. {_RELAY}"
    elif gateway and not service.open_internal_ports:
        cause = f"only a Prometheus on {gateway.hosts[0]} can reach the replicas."
        yield ("gateway",), f"{cause} {_RELAY}"
