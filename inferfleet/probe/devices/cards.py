"""Reads the CSV of hl-smi and nvidia-smi, and samples a host's cards with them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferfleet.probe.commands import ask

PATIENCE = 5
# Hosts store cards as numbers. Those of MIG instances begin here, ten to a GPU.
FIRST_INSTANCE = 1000


def gpu_of(card: int) -> int:
    return (card - FIRST_INSTANCE) // 10 if card >= FIRST_INSTANCE else card


def table(output: str, key: str) -> list[dict[str, str]]:
    """The rows that have a number under `key`. Cells that hold no value are left out."""
    lines = [[cell.strip() for cell in line.split(",")] for line in output.splitlines()]
    headers = ([cell.partition(" [")[0] for cell in line] for line in lines)
    names = next((header for header in headers if key in header), [])
    rows = [
        {name: cell for name, cell in zip(names, line) if cell.strip("[]") != "N/A"}
        for line in lines
        if len(line) == len(names)
    ]
    return [row for row in rows if row.get(key, "").isdecimal()]


@dataclass
class CardMeter:
    """How a vendor's tool is asked about cards at work."""

    # The fullest first: one field that a driver does not know fails the whole query.
    queries: Sequence[Sequence[str]]
    key: str
    # Our name for each of its fields.
    fields: Mapping[str, str]
    # Fields that show throttling: by any of these bits or, with 0, by changing.
    throttling: Mapping[str, int]
    _before: dict[tuple[str, str], int] = field(default_factory=dict)

    def sample(self) -> dict[str, dict[str, Any]]:
        """By the card's number. Empty if the tool does not answer."""
        for place, query in enumerate(self.queries):
            outcome = ask(query, PATIENCE)
            if cards := self.read(outcome["output"]):
                self.queries = self.queries[place:]
                return cards
            if outcome["status"] is None:
                break
        return {}

    def read(self, output: str) -> dict[str, dict[str, Any]]:
        return {row[self.key]: self._card(row) for row in table(output, self.key)}

    def _card(self, row: Mapping[str, str]) -> dict[str, Any]:
        numbers = {ours: _number(row.get(theirs, "")) for theirs, ours in self.fields.items()}
        card: dict[str, Any] = {name: value for name, value in numbers.items() if value is not None}
        for name, bits in self.throttling.items():
            if (value := _number(row.get(name, ""))) is not None:
                now, place = int(value), (row[self.key], name)
                has_changed = self._before.get(place, now) != now
                card["throttled"] = bool(now & bits) if bits else has_changed
                self._before[place] = now
        return card


def _number(cell: str) -> float | None:
    """A cell such as [Not Supported] is unknown, not zero."""
    if re.fullmatch(r"0x[0-9A-Fa-f]{1,16}", cell):
        return int(cell, 16)
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?[A-Za-z%]*", cell)
    return float(match[1]) if match else None
