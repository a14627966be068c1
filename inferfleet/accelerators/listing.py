"""Reads the CSV in which hl-smi and nvidia-smi list a host's cards."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inferfleet.accelerators.base import Card, Hardware
from inferfleet.errors import SettingError
from inferfleet.fleet import Accelerator
from inferfleet.fleet.versions import agree
from inferfleet.probe.devices.cards import table

MIB = 1 << 20


def read_rows(outcome: Mapping[str, Any], tool: str, key: str) -> list[dict[str, str]]:
    """One row for each card."""
    if cards := table(outcome["output"], key):
        return cards
    said = " ".join(outcome["output"].split())[:300] or "nothing"
    raise SettingError(f"{tool} lists no card: {said}. Install or repair the host's driver.")


def mebibytes(cell: str | None) -> int | None:
    """In bytes. A cell such as [Not Supported] is unknown, not zero."""
    match = re.fullmatch(r"(\d+)( MiB)?", cell or "")
    return int(match[1]) * MIB if match else None


def as_stated(accelerator: Accelerator, memory_mib: Mapping[str, int]) -> Hardware:
    known = memory_mib.get(re.sub(r"[\s_-]", "", accelerator.model or ""))
    count = accelerator.count or 0
    memory, ids = known and known * MIB, tuple(range(count))
    return Hardware(accelerator.kind, accelerator.model, count, accelerator.driver, memory, ids)


def as_found(accelerator: Accelerator, found: Sequence[Card]) -> Hardware:
    if len(found) < (accelerator.count or 0):
        raise SettingError(f"the host shows only {len(found)}. Lower it, or find them.", "count")
    cards = sorted(found, key=lambda card: card.id)[: accelerator.count]
    first = cards[0]
    if accelerator.driver and first.driver and not agree(accelerator.driver, first.driver):
        message = f"the host runs {first.driver}. Run inferfleet drivers, or change the key."
        raise SettingError(message, "driver")
    return Hardware(accelerator.kind, accelerator.model, driver=first.driver).with_cards(cards)
