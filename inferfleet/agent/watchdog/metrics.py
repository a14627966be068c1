"""The pages for Prometheus.

/metrics?service=NAME             what only inferfleet knows, of these services and the cards
/metrics/NAME/REPLICA             the engine's own, for which Prometheus then needs no API key
/targets?service=NAME&host=HOST   the addresses of those, for http_sd_configs
"""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Any
from urllib.parse import SplitResult, parse_qs

from inferfleet.agent.host.lock import is_deploying
from inferfleet.agent.watchdog.replica import ReplicaWatch, Watches
from inferfleet.probe.devices.cards import CardMeter, gpu_of
from inferfleet.probe.devices.health import examine_cards
from inferfleet.probe.files import link_name
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.llm import http
from inferfleet.probe.loadgen.metrics import metrics_endpoints
from inferfleet.probe.records import is_worker
from inferfleet.probe.service.history import is_drained
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import VERDICTS, is_watched, read_settings

# The vendor's tool is slow, so it is asked only this often, and a scrape waits only so long.
CARD_SECONDS, CARD_PATIENCE = 30, 5
ENGINE_PATIENCE = 30

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_MEANINGS = {
    "deploying": "Whether a run of inferfleet has the host's lock.",
    "release_info": "The current release. Unequal hosts share its revision.",
    "drained": "Whether the service is drained on this host.",
    "replica_expected": "Whether the replica should serve: it is not stopped, paused or drained.",
    "replica_running": "Whether its process runs.",
    "replica_verified": "Whether that process has passed its checks, and is not hung.",
    "replica_restarts_total": "Starts by its supervisor, since a deploy or a boot.",
    "replica_card_info": "The cards that it has.",
    "watchdog_verdict": "1 for the watchdog's present verdict.",
    "watchdog_hangs_total": "Hangs since the last deploy.",
    "watchdog_restarts_total": "Restarts by the watchdog since the last deploy.",
    "watchdog_token_seconds": "How long the watchdog's request for one token took, or has waited.",
    "card_failed": "Whether the card has a fault that rules it out.",
    "card_warning": "Whether the card has a lesser fault.",
    "card_power_watts": "The card's power draw.",
    "card_memory_used_bytes": "The card's memory in use.",
    "card_temperature_celsius": "The card's temperature.",
    "card_utilization_ratio": "The share of the time that the card works.",
}
# CardMeter's readings, each with its metric and the factor to that metric's unit.
_READINGS = {
    "power_w": ("card_power_watts", 1),
    "memory_mib": ("card_memory_used_bytes", 1 << 20),
    "temperature_c": ("card_temperature_celsius", 1),
    "utilization": ("card_utilization_ratio", 0.01),
}

Sample = tuple[str, dict[str, Any], float]
# The status, the content's type, and the content.
Page = tuple[str, str, bytes]


@dataclass
class Exporter:
    layout: Layout
    watches: Watches
    _cards: list[Sample] = field(default_factory=list)
    _cards_read: float = -CARD_SECONDS
    _reader: threading.Thread | None = None

    def page(self, url: SplitResult, peer: IPv4Address | IPv6Address, authority: str) -> Page:
        query, services = parse_qs(url.query), self._open_to(peer)
        if not (services or peer.is_loopback):
            return "403 Forbidden", _TEXT, f"Add {peer} to monitoring.scrapers.\n".encode()
        services = [one for one in services if one.name in query.get("service", [one.name])]
        if url.path == "/metrics":
            return "200 OK", _TEXT, _as_text([*self._host(services)]).encode()
        if url.path == "/targets":
            targets = _targets(services, authority, query.get("host", [authority])[0])
            return "200 OK", "application/json", json.dumps([*targets]).encode()
        for service in services:
            for replica in service.replicas():
                if url.path == _path_of(service, replica):
                    return _relay(service, replica)
        return "404 Not Found", _TEXT, b"See /metrics and /targets.\n"

    def _open_to(self, peer: IPv4Address | IPv6Address) -> list[ServiceFolder]:
        def admits(service: ServiceFolder) -> bool:
            settings = read_settings(service)
            is_named = any(peer in ip_network(one) for one in settings.get("scrapers", ()))
            return bool(settings.get("port")) and (is_named or peer.is_loopback)

        return list(filter(admits, self.layout.services()))

    def _host(self, services: list[ServiceFolder]) -> Iterator[Sample]:
        yield "deploying", {}, is_deploying(self.layout)
        for service in (one for one in services if one.manifest()):
            state, release = service.state(), link_name(service.current)
            about = {"release": release, "revision": state.get("revision") or ""}
            about["engine"] = service.manifest().get("engine")
            yield "release_info", {"service": service.name, **about}, 1
            yield "drained", {"service": service.name}, is_drained(service)
            for replica in service.replicas():
                watch = self.watches.get((service.name, replica)) or ReplicaWatch(service, replica)
                own = {"service": service.name, "replica": replica}
                yield from ((name, own | more, value) for name, more, value in _replica(watch))
        yield from self._card_samples(services)

    def _card_samples(self, services: list[ServiceFolder]) -> list[Sample]:
        def read() -> None:
            self._cards = list(_cards(self.layout))

        is_due = time.monotonic() - self._cards_read >= CARD_SECONDS
        if services and is_due and not (self._reader and self._reader.is_alive()):
            self._cards_read, reader = time.monotonic(), threading.Thread(target=read, daemon=True)
            reader.start()
            self._reader = reader
            reader.join(CARD_PATIENCE)
        return self._cards


def _replica(watch: ReplicaWatch) -> Iterator[Sample]:
    service, stored = watch.service, watch.stored
    process, state = process_state(service, watch.replica), service.state()
    is_enabled = process.enabled or service.enabled_file.exists()
    yield (
        "replica_expected",
        {},
        is_enabled and not (state.get("paused_by") or is_drained(service)),
    )
    yield "replica_running", {}, process.running
    is_verified = process.running and state.get("proof") and watch.may_have_requests
    yield "replica_verified", {}, bool(is_verified)
    yield "replica_restarts_total", {}, process.restarts
    for cards in service.manifest().get("cards", [])[watch.replica :][:1]:
        yield from (("replica_card_info", {"card": gpu}, 1) for gpu in {*map(gpu_of, cards)})
    if not read_settings(service).get("timeout"):
        return
    yield "watchdog_hangs_total", {}, stored.get("hangs", 0)
    yield "watchdog_restarts_total", {}, stored.get("restarts", 0)
    if is_watched(service):
        verdict, since = watch.verdict, watch.waits_since
        yield from (("watchdog_verdict", {"verdict": one}, one == verdict) for one in VERDICTS)
        if waits := list(filter(None, [watch.answered_in, since and time.monotonic() - since])):
            yield "watchdog_token_seconds", {}, round(max(waits), 3)


def _cards(layout: Layout) -> Iterator[Sample]:
    services = layout.services()
    settings = next((own for own in map(read_settings, services) if own.get("meter")), None)
    if not (settings and (meter := settings["meter"])):
        return
    used = (card for one in services for cards in one.manifest().get("cards", []) for card in cards)
    for card, faults in examine_cards(settings["kind"], list(map(gpu_of, used)))[0].items():
        yield "card_failed", {"card": card}, any(fault.is_error for fault in faults)
        yield "card_warning", {"card": card}, any(not fault.is_error for fault in faults)
    for number, readings in CardMeter(**meter).sample().items():
        for key in readings.keys() & _READINGS.keys():
            yield _READINGS[key][0], {"card": number}, readings[key] * _READINGS[key][1]


def _as_text(samples: list[Sample]) -> str:
    lines = []
    for name, meaning in _MEANINGS.items():
        metric, kind = f"inferfleet_{name}", "counter" if name.endswith("_total") else "gauge"
        if own := [(labels, value) for known, labels, value in samples if known == name]:
            lines += [f"# HELP {metric} {meaning}", f"# TYPE {metric} {kind}"]
        for labels, value in own:
            pairs = ",".join(f"{key}={json.dumps(str(text))}" for key, text in labels.items())
            lines.append(f"{metric}{{{pairs}}} {value:.12g}")
    return "".join(f"{line}\n" for line in lines)


def _path_of(service: ServiceFolder, replica: int) -> str:
    return f"/metrics/{service.name}/{replica}"


def _targets(services: list[ServiceFolder], authority: str, host: str) -> Iterator[dict[str, Any]]:
    for service in (one for one in services if not (is_drained(one) or is_worker(one.manifest()))):
        for replica in service.replicas():
            labels = {"host": host, "service": service.name, "replica": str(replica)}
            labels |= {"instance": f"{host}/{service.name}/{replica}"}
            labels |= {"engine": service.manifest().get("engine", "")}
            labels["__metrics_path__"] = _path_of(service, replica)
            yield {"targets": [authority], "labels": labels}


def _relay(service: ServiceFolder, replica: int) -> Page:
    """An engine that answers, and has no metrics, is up."""
    try:
        where = metrics_endpoints(service)[replica]
        status, body = asyncio.run(http.get(where, "/metrics", ENGINE_PATIENCE))
    except (http.HttpError, IndexError) as error:
        return "502 Bad Gateway", _TEXT, f"{error}\n".encode()
    return "200 OK", _TEXT, body if status == 200 else b""
