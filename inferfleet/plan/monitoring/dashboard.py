"""A Grafana dashboard, with only those panels for which the fleet has figures."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from inferfleet.accelerators import ACCELERATORS
from inferfleet.fleet import Fleet, FleetFile
from inferfleet.plan.monitoring.scrape import fleet_label, monitored_hosts, monitored_services

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_REPLICA, _CARD = "{{host}} {{service}}/{{replica}}", "{{host}} card {{card}}"
_COLUMNS, _WIDTH, _HEIGHT = 3, 8, 8
# These count neither their cache nor the time to a first token.
_TERSE_ENGINES = {"llamacpp", "tgi"}


class _Panel(NamedTuple):
    title: str
    # With %s where the labels that choose a fleet go.
    query: str
    legend: str = _REPLICA
    unit: str = "short"


def dashboard(file: FleetFile) -> dict[str, Any]:
    label = fleet_label(file)
    services = f'label_values(inferfleet_release_info{{fleet="{label}"}}, service)'
    variables = [
        {"name": "source", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
        {"name": "service", "type": "query", "datasource": _SOURCE, "query": services}
        | {"refresh": 2, "multi": True, "includeAll": True, "allValue": ".*"}
        | {"current": {"text": "All", "value": "$__all"}},
    ]
    return {
        "uid": f"inferfleet-{label}".replace(".", "_")[:40],
        "title": f"inferfleet: {label}",
        "schemaVersion": 36,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "templating": {"list": variables},
        "panels": [_graph(*pair, label) for pair in enumerate(_panels(file.fleet))],
    }


def _panels(fleet: Fleet) -> Iterator[_Panel]:
    services = [fleet.services[name] for name in monitored_services(fleet)]
    generating = {service.engine for service in services if service.task == "generate"}
    groups = (fleet.groups[fleet.group_of(host)] for host in monitored_hosts(fleet))
    yield _Panel(
        "Replicas in service", "sum by (service) (inferfleet_replica_verified%s)", "{{service}}"
    )
    releases = "count by (service, release) (inferfleet_release_info%s)"
    yield _Panel("Hosts on each release", releases, "{{service}} {{release}}")
    yield _Panel("Restarts in an hour", "increase(inferfleet_replica_restarts_total%s[1h])")
    if any(service.watchdog for service in services):
        yield _Panel("Hangs in an hour", "increase(inferfleet_watchdog_hangs_total%s[1h])")
        yield _Panel("Wait for one token", "inferfleet_watchdog_token_seconds%s", unit="s")
    yield _Panel("Requests running", "inferfleet:requests_running%s")
    yield _Panel("Requests waiting", "inferfleet:requests_waiting%s")
    if generating:
        yield _Panel("Output tokens a second", "inferfleet:output_tokens:rate5m%s")
    if generating - _TERSE_ENGINES:
        yield _Panel("Time to first token, p95", "inferfleet:first_token_seconds:p95%s", unit="s")
        yield _Panel("KV cache in use", "inferfleet:kv_cache_usage%s", unit="percentunit")
    if any(ACCELERATORS[group.accelerator.kind].meter for group in groups):
        yield _Panel("Failed cards", "sum by (host) (inferfleet_card_failed%s)", "{{host}}")
        yield _Panel("Utilization", "inferfleet_card_utilization_ratio%s", _CARD, "percentunit")
        yield _Panel("Card memory in use", "inferfleet_card_memory_used_bytes%s", _CARD, "bytes")
        yield _Panel("Power", "inferfleet_card_power_watts%s", _CARD, "watt")
        yield _Panel("Temperature", "inferfleet_card_temperature_celsius%s", _CARD, "celsius")
    if fleet.gateways:
        replies = "sum by (service, code) (rate(haproxy_backend_http_responses_total%s[5m])) > 0"
        yield _Panel("Replies through the gateway", replies, "{{service}} {{code}}", "reqps")
        for title, metric in (
            ("Requests open", "current_sessions"),
            ("Replicas up", "active_servers"),
        ):
            query = f"sum by (host, service) (haproxy_backend_{metric}%s)"
            yield _Panel(f"{title} at the gateway", query, "{{host}} {{service}}")


def _graph(number: int, panel: _Panel, label: str) -> dict[str, Any]:
    # A card belongs to its host, and to no service.
    service = "" if "inferfleet_card_" in panel.query else ', service=~"$service"'
    # HAProxy has backends that are no service's.
    service += ', service!=""' if "haproxy_" in panel.query else ""
    query, (row, column) = panel.query % f'{{fleet="{label}"{service}}}', divmod(number, _COLUMNS)
    return {
        "id": number + 1,
        "type": "timeseries",
        "title": panel.title,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}, "overrides": []},
        "targets": [{"refId": "A", "expr": query, "legendFormat": panel.legend}],
    }
