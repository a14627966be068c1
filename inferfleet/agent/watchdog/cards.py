"""Whether one replica's cards are fit for a start."""

from __future__ import annotations

from typing import NamedTuple

from inferfleet.probe.devices.cards import gpu_of
from inferfleet.probe.devices.health import examine_cards
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.service.watchdog import read_settings


class CardReport(NamedTuple):
    # The first fault that rules a card out, with its fix.
    fault: str | None = None
    # False too when the vendor's tool does not answer.
    is_healthy: bool = True
    output: str = ""


def examine(service: ServiceFolder, replica: int) -> CardReport:
    if not (cards := service.manifest().get("cards")):
        return CardReport()
    own = list(map(gpu_of, cards[replica]))
    faults, output = examine_cards(read_settings(service).get("kind", ""), own)
    errors = [one for card in own for one in faults.get(card, ()) if one.is_error]
    fault = f"{errors[0].cause} {errors[0].fix}" if errors else None
    return CardReport(fault, bool(faults) and not errors, output)
