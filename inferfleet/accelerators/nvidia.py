"""NVIDIA GPUs. Cards go by their place on the PCI bus, as nvidia-smi numbers them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferfleet.accelerators.base import AcceleratorKind, Cards, Hardware, listed
from inferfleet.accelerators.listing import Card, as_found, as_stated, mebibytes, read_rows
from inferfleet.accelerators.nvidia_driver import VENDOR
from inferfleet.fleet import Accelerator
from inferfleet.probe.devices.cards import table

# For checks without a host. Of a name's variants the largest stands here, to refuse none wrongly.
MEMORY_MIB = {
    "t4": 15360,
    "a10": 23028,
    "a10g": 23028,
    "a30": 24576,
    "a40": 46068,
    "a100": 81920,
    "a800": 81920,
    "l4": 23034,
    "l20": 46068,
    "l40": 46068,
    "l40s": 46068,
    "h20": 143771,
    "h100": 95830,
    "h800": 81559,
    "h200": 143771,
    "b200": 183359,
}
# A desktop takes a little, and an engine wants the other nine tenths.
IDLE_SHARE = 0.1

# One card on the host's own memory, for which nvidia-smi has no figures.
_UNIFIED = re.compile(r"\b(gb10|thor)\b", re.IGNORECASE)
# Linux uses the memory of these as its own too, and nvidia-smi counts that as in use.
_COHERENT = re.compile(r"\bg[hb][23]00\b", re.IGNORECASE)
_FIELDS = "index,name,driver_version,memory.total,memory.used,compute_cap"
_READINGS = {
    "power.draw": "power_w",
    "memory.used": "memory_mib",
    "temperature.gpu": "temperature_c",
    "utilization.gpu": "utilization",
}
# By its name and its older one: hardware slowdown, heat and the power brake. The power cap is
# left out, as it is ordinary at full load.
_THROTTLING = {"clocks_event_reasons.active": 0xE8, "clocks_throttle_reasons.active": 0xE8}


def hardware(accelerator: Accelerator, machine: Mapping[str, Any]) -> Hardware:
    """`machine` may also have `processes`, the driver's list of them."""
    if machine:
        rows = read_rows(machine["cards"], "nvidia-smi", "index")
        found = as_found(accelerator, [_card(row) for row in rows])
    else:
        found = as_stated(accelerator, MEMORY_MIB)
    if found.memory or not _UNIFIED.search(found.model or ""):
        return found
    memory, users = machine.get("memory_bytes"), table(machine.get("processes", ""), "pid")
    used = sum(mebibytes(row.get("used_gpu_memory")) or 0 for row in users)
    is_busy = memory and used > IDLE_SHARE * memory
    return replace(found, memory=memory, busy=found.ids if is_busy else (), shares_memory=True)


def busy_advice(name: str) -> str:
    advice = " It may be Linux's page cache: run sysctl vm.drop_caches=1 there."
    return advice if _COHERENT.search(name) else ""


def _card(row: Mapping[str, str]) -> Card:
    memory, used = mebibytes(row.get("memory.total")), mebibytes(row.get("memory.used"))
    return Card(
        id=int(row["index"]),
        name=row.get("name"),
        driver=row.get("driver_version"),
        memory=memory,
        busy=bool(memory and used and used > IDLE_SHARE * memory),
        capability=row.get("compute_cap"),
    )


def choose(free: Sequence[int], size: int) -> Cards | None:
    return tuple(free[:size]) if len(free) >= size else None


def select(cards: Cards) -> dict[str, str]:
    # CUDA would otherwise number the fastest card first.
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": listed(cards)}


def model_of(name: str) -> str | None:
    return next((word for word in re.split(r"\W+", name.lower()) if word in MEMORY_MIB), None)


KIND = AcceleratorKind(
    hardware=hardware,
    query=("nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv"),
    choose=choose,
    select=select,
    card_variables=("CUDA_VISIBLE_DEVICES",),
    vendor=VENDOR,
    model_of=model_of,
    busy_advice=busy_advice,
    meter={
        "queries": [
            ("nvidia-smi", f"--query-gpu={','.join(['index', *_READINGS, *more])}", "--format=csv")
            for more in (*([name] for name in _THROTTLING), [])
        ],
        "key": "index",
        "fields": _READINGS,
        "throttling": _THROTTLING,
    },
)
