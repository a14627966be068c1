"""What the fleet file asks of a host's watchdog, and how a host differs from that."""

import json
from typing import cast

from inferfleet.accelerators import ACCELERATORS
from inferfleet.engines import ENGINES
from inferfleet.fleet import Fleet
from inferfleet.plan.host.survey import Survey
from inferfleet.probe.records import WatchdogSettings
from inferfleet.probe.service.watchdog import WATCHDOG_FORMAT


def has_metrics(fleet: Fleet, name: str) -> bool:
    """If not, nothing of ours stays on a host. A head reads its workers' cards through theirs."""
    service = fleet.services[name]
    return bool(service.watchdog or service.spans_hosts or fleet.monitoring.model_fields_set)


def watchdog_settings(fleet: Fleet, name: str, kind: str) -> WatchdogSettings:
    service, scrapers = fleet.services[name], fleet.monitoring.scrapers
    settings = WatchdogSettings(
        format=WATCHDOG_FORMAT,
        timeout=service.watchdog.timeout if service.watchdog else None,
        port=fleet.watchdog_port if has_metrics(fleet, name) else None,
        bind="" if scrapers or service.gateway or service.spans_hosts else "127.0.0.1",
        scrapers=scrapers,
        kind=kind,
        meter=ACCELERATORS[kind].meter,
        failures=list(ENGINES[service.engine].failures),
    )
    # As a host would give it back.
    return cast(WatchdogSettings, json.loads(json.dumps(settings)))


def watchdog_fault(host: Survey, name: str, wanted: WatchdogSettings) -> str | None:
    if not (host.watchdog.version and (settings := host.service(name).watchdog)):
        return "is not set up"
    if settings != wanted:
        return "has other settings"
    seen = host.service(name)
    if host.supervisor != "systemd" and seen.running and not seen.has_enabled_file:
        return "would not start it at boot"
    return "is not running" if wanted["port"] and not host.watchdog.running else None
