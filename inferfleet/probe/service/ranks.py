"""Asks the watchdog of another host of the same replica how its rank is doing."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from typing import Any, TypedDict, cast

from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service.endpoint import Endpoint, get
from inferfleet.probe.service.supervisors import engine_log
from inferfleet.probe.service.watchdog import read_settings

NOTICE_SECONDS = 5
# NCCL's src/init.cc says this for each communicator.
OVER_TCP = "NCCL INFO Using network Socket"


class RankReport(TypedDict):
    # As probe/service/watchdog.py names them: its own process, and by host those it has joined.
    process: str | None
    joined: dict[str, str]
    verdict: str


def rank_report(service: ServiceFolder, address: str) -> RankReport | None:
    return cast("RankReport | None", _ask(service, address, "rank"))


def rank_cards(service: ServiceFolder, address: str) -> dict[str, Any]:
    """A CardMeter's readings of that rank's cards. Empty if it does not answer."""
    return _ask(service, address, "cards") or {}


def peers_of(service: ServiceFolder) -> dict[str, str]:
    """The other hosts of its replica, each with its address."""
    if not (rank := service.manifest().get("rank")):
        return {}
    peers = dict(zip(rank["hosts"], rank["addresses"]))
    del peers[rank["hosts"][rank["index"]]]
    return peers


def unheard_peers(layout: Layout, name: str) -> list[str]:
    """A watchdog takes a moment to notice a new rank."""
    service, deadline = layout.service(name), time.monotonic() + NOTICE_SECONDS
    unheard = peers_of(service)
    while True:
        unheard = {host: at for host, at in unheard.items() if not rank_report(service, at)}
        if not unheard or time.monotonic() > deadline:
            return list(unheard)
        time.sleep(0.2)


def uses_tcp(layout: Layout, name: str) -> bool:
    return OVER_TCP in engine_log(layout.service(name), 0)


def _ask(service: ServiceFolder, address: str, page: str) -> dict[str, Any] | None:
    where = Endpoint(address, read_settings(service).get("port") or 0)
    with suppress(OSError, ValueError):
        return dict(json.loads(get(where, f"/{page}/{service.name}")))
    return None
