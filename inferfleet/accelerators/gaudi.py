"""Intel Gaudi. Cards go by module id, the slot on the board: their indexes change at each boot."""

from collections.abc import Mapping, Sequence
from typing import Any

from inferfleet.accelerators.base import AcceleratorKind, Card, Cards, Hardware, listed
from inferfleet.accelerators.gaudi_driver import VENDOR
from inferfleet.accelerators.listing import MIB, as_found, as_stated, mebibytes, read_rows
from inferfleet.fleet import Accelerator

MEMORY_MIB = {"gaudi1": 32768, "gaudi2": 98304, "gaudi2e": 98304, "gaudi3": 131072}
_PRODUCTS = {"HL-20": "gaudi1", "HL-22": "gaudi2", "HL-288E": "gaudi2e", "HL-3": "gaudi3"}
# An idle card shows up to 768 MiB in use, and a busy one may show no process and no load.
IDLE_AT_MOST = 1536 * MIB

_FIELDS = "module_id,name,driver_version,memory.total,memory.used"
_READINGS = {
    "power.draw": "power_w",
    "memory.used": "memory_mib",
    "temperature.aip": "temperature_c",
    "utilization.aip": "utilization",
}
# How long the latest slowdown for heat has lasted. One for power is ordinary at full load.
_THROTTLING = "stats.violation.thermal"


def hardware(accelerator: Accelerator, machine: Mapping[str, Any]) -> Hardware:
    if not machine:
        return as_stated(accelerator, MEMORY_MIB)
    cards = [
        Card(
            id=int(row["module_id"]),
            name=row.get("name"),
            driver=row.get("driver_version"),
            memory=mebibytes(row.get("memory.total")),
            busy=(mebibytes(row.get("memory.used")) or 0) > IDLE_AT_MOST,
        )
        for row in read_rows(machine["cards"], "hl-smi", "module_id")
    ]
    return as_found(accelerator, cards)


def choose(free: Sequence[int], size: int) -> Cards | None:
    """Part of a board works only as an aligned group: 0,1 or 2,3, but never 1,2."""
    groups = (tuple(range(first, first + size)) for first in free if first % size == 0)
    return next((group for group in groups if set(group) <= set(free)), None)


def model_of(name: str) -> str | None:
    by_product = (model for start, model in _PRODUCTS.items() if name.upper().startswith(start))
    return name if name in MEMORY_MIB else next(by_product, None)


KIND = AcceleratorKind(
    hardware=hardware,
    query=("hl-smi", "-Q", _FIELDS, "-f", "csv"),
    choose=choose,
    group_sizes=(1, 2, 4, 8),
    select=lambda cards: {"HABANA_VISIBLE_MODULES": listed(cards)},
    card_variables=("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID", "HPU_VISIBLE_DEVICES"),
    profiles="/etc/profile.d/habanalabs*.sh",
    vendor=VENDOR,
    model_of=model_of,
    meter={
        "queries": [
            ("hl-smi", "-Q", ",".join(["module_id", *_READINGS, *more]), "-f", "csv")
            for more in ([_THROTTLING], [])
        ],
        "key": "module_id",
        "fields": _READINGS,
        "throttling": {_THROTTLING: 0},
    },
)
