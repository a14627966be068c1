"""NVIDIA GPUs. Cards go by their place on the PCI bus, as nvidia-smi numbers them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from inferfleet.accelerators.base import AcceleratorKind, Card, Cards, Hardware, listed, small_cards
from inferfleet.accelerators.listing import as_found, as_stated, mebibytes, read_rows
from inferfleet.accelerators.nvidia_driver import VENDOR
from inferfleet.fleet import Accelerator
from inferfleet.fleet.schema.cards import instance_id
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
_INSTANCE = re.compile(r"MIG \S*?(\d+)gb\S* +Device +(\d): \(UUID: (MIG-[\w/-]+)\)")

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
    """`machine` may also have the driver's `processes` and `instances`, and the `held` cards."""
    found = _as_found(accelerator, machine) if machine else as_stated(accelerator, MEMORY_MIB)
    if found.memory or not _UNIFIED.search(found.model or ""):
        return found
    memory, users = machine.get("memory_bytes"), table(machine.get("processes", ""), "pid")
    used = sum(mebibytes(row.get("used_gpu_memory")) or 0 for row in users)
    is_busy = memory and used > IDLE_SHARE * memory
    return replace(found, memory=memory, busy=found.ids if is_busy else (), shares_memory=True)


def _as_found(accelerator: Accelerator, machine: Mapping[str, Any]) -> Hardware:
    """A card that a service holds stays as it is, so that the service need not restart."""
    cards = [_card(row) for row in read_rows(machine["cards"], "nvidia-smi", "index")]
    held = set(machine.get("held", ()))
    small = small_cards(cards) - held
    if accelerator.count and accelerator.count <= len(cards) - len(small):
        cards = [card for card in cards if card.id not in small]
    whole = as_found(accelerator, cards)
    listing = machine.get("instances", "")
    split = {gpu.id: [*_instances(gpu, listing)] for gpu in whole.found if gpu.id not in held}
    return whole.with_cards([one for gpu in whole.found for one in split.get(gpu.id) or [gpu]])


def _instances(gpu: Card, listing: str) -> Iterator[Card]:
    """From `nvidia-smi -L`. A profile's name rounds its memory up, so that no fit is refused."""
    below = re.search(rf"(?m)^GPU {gpu.id}:.*\n((?:[ \t]+MIG .*\n?)+)", listing)
    found = _INSTANCE.findall(below[1]) if below else []
    for gib, index, uuid in found:
        # Many engines cannot read a UUID, and an only instance does not need one.
        selector = uuid if len(found) > 1 else str(gpu.id)
        number, memory = instance_id(gpu.id, int(index)), int(gib) << 30
        yield replace(gpu, id=number, memory=memory, busy=False, selector=selector)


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
    can_share=True,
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
