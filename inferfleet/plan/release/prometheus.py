"""Prometheus scrape targets, in the form of its file-based discovery."""

import ipaddress
from collections.abc import Iterator, Mapping
from typing import Any

from inferfleet.errors import SettingWarning
from inferfleet.fleet import LOCAL, FleetFile
from inferfleet.plan.release.preview import preview
from inferfleet.plan.release.spec import ReleaseSpec
from inferfleet.probe.service.endpoint import authority

_OWN_PORT = "--metrics-port"


def scrape_targets(
    file: FleetFile, addresses: Mapping[str, str]
) -> tuple[list[dict[str, Any]], list[str]]:
    """For the hosts of `addresses`, with warnings. One that is down stays in, to raise an alert."""
    targets, warnings = [], []
    for name, service in file.fleet.services.items():
        spec, bind = preview(file, name, {}, None), ipaddress.ip_address(service.bind)
        hosts = [host for host in file.fleet.groups[service.group].hosts if host in addresses]
        for host in hosts:
            address = "127.0.0.1" if host == LOCAL else addresses[host]
            address = address if bind.is_unspecified or bind.is_loopback else service.bind
            for replica, launch in enumerate(spec.usual_launches):
                port = launch.internal_ports.get(_OWN_PORT, service.ports[replica])
                labels = {"service": name, "host": host, "replica": str(replica)}
                labels["engine"] = service.engine
                if launch.tls:
                    labels["__scheme__"] = "https"
                targets.append({"targets": [authority(address, port)], "labels": labels})
        if set(hosts) - {LOCAL}:
            warnings += file.warnings(name, _obstacles(spec))
    return targets, warnings


def _obstacles(spec: ReleaseSpec) -> Iterator[SettingWarning]:
    service = spec.service
    if _OWN_PORT in spec.usual_launches[0].internal_ports:
        if not service.open_internal_ports:
            yield ("engine",), "its metrics port is closed to Prometheus. See open_internal_ports."
    elif ipaddress.ip_address(service.bind).is_loopback:
        yield ("bind",), "Prometheus cannot reach a loopback address. Set bind: 0.0.0.0."
    elif service.gateway and not service.open_internal_ports:
        yield ("gateway",), f"only a Prometheus on {service.gateway.host} can reach the replicas."
