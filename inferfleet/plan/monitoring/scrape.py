"""Prometheus's configuration: each host's watchdog, and through that each engine."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from inferfleet.fleet import LOCAL, Fleet, FleetFile
from inferfleet.plan.monitoring.watchdog import has_metrics
from inferfleet.probe.service.endpoint import authority

RULES_FILE = "rules.yml"
# A backend's name begins with its service's.
_SERVICE = {"source_labels": ["proxy"], "regex": "(.+):.+", "target_label": "service"}


def fleet_label(file: FleetFile) -> str:
    """Tells this fleet's series from another's. It needs no quoting in a query."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", file.fleet.name or file.path.stem)


def monitored_services(fleet: Fleet) -> list[str]:
    return [name for name in fleet.services if has_metrics(fleet, name)]


def monitored_hosts(fleet: Fleet) -> list[str]:
    wanted = {host for name in monitored_services(fleet) for host in fleet.hosts_of(name)}
    return [host for host in fleet.hosts if host in wanted and host not in fleet.out]


def gateway_hosts(fleet: Fleet) -> list[str]:
    wanted = {host for gateway in fleet.gateways.values() for host in gateway.hosts}
    return [host for host in fleet.hosts if host in wanted and host not in fleet.out]


def scrape_config(file: FleetFile, addresses: Mapping[str, str], seconds: int) -> dict[str, Any]:
    """Hosts list their own replicas, so a drain or another count of them needs no new file."""
    label, services = fleet_label(file), monitored_services(file.fleet)

    def place(host: str, port: int) -> str:
        return authority("127.0.0.1" if host == LOCAL else addresses[host], port)

    watched = (host for host in monitored_hosts(file.fleet) if host in addresses)
    places = {host: place(host, file.fleet.watchdog_port) for host in watched}

    def job(kind: str, **targets: Any) -> dict[str, Any]:
        return {
            "job_name": f"inferfleet-{label}-{kind}",
            "scrape_interval": f"{seconds}s",
            "scrape_timeout": f"{seconds}s",
            "relabel_configs": [{"target_label": "fleet", "replacement": label}],
            **targets,
        }

    def discovery(host: str) -> dict[str, str]:
        query = urlencode({"host": host, "service": services}, doseq=True)
        url = f"http://{places[host]}/targets?{query}"
        return {"url": url, "refresh_interval": f"{4 * seconds}s"}

    hosts = [{"targets": [where], "labels": {"host": host}} for host, where in places.items()]
    jobs = [
        job("hosts", params={"service": services}, static_configs=hosts),
        job("engines", http_sd_configs=list(map(discovery, places))),
    ]
    gateways = [
        {"targets": [place(host, gateway.metrics_port)], "labels": {"host": host, "gateway": name}}
        for name, gateway in file.fleet.gateways.items()
        for host in gateway.hosts
        if host in addresses
    ]
    if gateways:
        jobs.append(job("gateways", static_configs=gateways, metric_relabel_configs=[_SERVICE]))
    return {"rule_files": [RULES_FILE], "scrape_configs": jobs}
