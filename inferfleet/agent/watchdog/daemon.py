"""The watchdog's process: a thread for each replica, and a listener for each port."""

from __future__ import annotations

import os
import signal
import threading
import time

from inferfleet.agent.process.supervision import start
from inferfleet.agent.process.watchdog import start_watchdog
from inferfleet.agent.watchdog.listener import Listener
from inferfleet.agent.watchdog.metrics import Exporter
from inferfleet.agent.watchdog.ranks import watch_of
from inferfleet.agent.watchdog.replica import Watches, say
from inferfleet.probe.commands import ask
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.supervisors import process_state
from inferfleet.probe.service.watchdog import GATEWAY_POLL_MS, read_settings, zipapp_of

# How soon it follows a change of the services or their settings.
REREAD_SECONDS = 2


def watch(layout: Layout) -> None:
    watches: Watches = {}
    listeners: dict[tuple[str, int], Listener | None] = {}
    exporter = Exporter(layout, watches)
    signal.signal(signal.SIGTERM, lambda *_: _leave(watches))
    while zipapp_of(layout).exists():
        settings = {service: read_settings(service) for service in layout.services()}
        ours = {service: own for service, own in settings.items() if own.get("port")}
        _watch_only(watches, {(s.name, replica) for s in ours for replica in s.replicas()}, layout)
        # Of two services that name one port, the one that listens on every address comes last.
        places = sorted(((own["bind"], own["port"] or 0) for own in ours.values()), reverse=True)
        _listen_only(listeners, {*{port: (bind, port) for bind, port in places}.values()}, exporter)
        time.sleep(REREAD_SECONDS)


def boot(layout: Layout) -> None:
    """Does for supervisord what systemd does by itself. The watchdog first, to hold traffic off."""
    start_watchdog(layout)
    for service in layout.services():
        is_up = any(process_state(service, replica).pid for replica in service.replicas())
        if service.enabled_file.exists() and not is_up:
            try:
                start(service)
            except (Failure, OSError) as failure:
                say(f"{service.name} does not start: {failure}")


def _leave(watches: Watches) -> None:
    """At a shutdown, the gateway hears "down" first, and keeps to that until it hears otherwise."""
    if ask(["systemctl", "is-system-running"], patience=5)["output"].strip() == "stopping":
        for one in watches.values():
            one.has_ended = one.is_shutting_down = True
        time.sleep(2 * GATEWAY_POLL_MS / 1000)
    os._exit(0)


def _watch_only(watches: Watches, replicas: set[tuple[str, int]], layout: Layout) -> None:
    moved = {key for key, one in watches.items() if one.rank != one.service.manifest().get("rank")}
    for key in (watches.keys() - replicas) | moved:
        watches.pop(key).has_ended = True
    for name, replica in replicas - watches.keys():
        watches[name, replica] = one = watch_of(layout.service(name), replica)
        threading.Thread(target=one.keep_watching, daemon=True).start()


def _listen_only(
    listeners: dict[tuple[str, int], Listener | None],
    places: set[tuple[str, int]],
    exporter: Exporter,
) -> None:
    """A port that is taken is tried again and again, and complained of once."""
    for place in listeners.keys() - places:
        if listener := listeners.pop(place):
            listener.close()
    for place in (place for place in places if not listeners.get(place)):
        try:
            listeners[place] = Listener(*place, exporter)
        except OSError as error:
            if place not in listeners:
                say(f"cannot listen on port {place[1]}: {error.strerror}. Set monitoring.port.")
            listeners[place] = None
