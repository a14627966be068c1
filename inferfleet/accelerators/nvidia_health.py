"""What can be wrong with NVIDIA's driver and cards."""

import re
from collections.abc import Iterator

from inferfleet.accelerators.system import System
from inferfleet.errors import Problem
from inferfleet.probe.devices.cards import table
from inferfleet.probe.devices.health import NVIDIA_QUERIES, RESET, nvidia_faults, rows_by_card

VERSION_FILE = "/proc/driver/nvidia/version"
FILES = [VERSION_FILE, "/sys/class/infiniband/*/device/vpd"]

_PROCESS_FIELDS = "pid,process_name,used_gpu_memory"
COMMANDS = {
    **NVIDIA_QUERIES,
    "fabric": ["nvidia-smi", "--query-gpu=index,fabric.state", "--format=csv"],
    "processes": ["nvidia-smi", f"--query-compute-apps={_PROCESS_FIELDS}", "--format=csv"],
    "instances": ["nvidia-smi", "-L"],
    "fabric manager": ["systemctl", "is-active", "nvidia-fabricmanager"],
    "xids": ["sh", "-c", "dmesg | grep 'NVRM: Xid' | tail -n 100"],
}
# Those after which a card needs a reset. Others are an application's faults, or only notes.
_GRAVE_XIDS = {48, 62, 64, 74, 79, 95, 109, 119, 120, 140, 143}
# NVLink's say whether they are fatal, and 154 ends with the recovery that the card now needs.
_GRAVE_WORDS = r" Fatal | to 0x\w+ \([^)]*(Reset|Reboot)"


def loaded(system: System) -> str | None:
    match = re.search(r"^NVRM.*?\s(\d{3}\.[\d.]+)\s", system.files.get(VERSION_FILE, ""))
    return match[1] if match else None


def needs_subnet_manager(system: System) -> bool:
    """From NVLink 5 on, the switches are not on the PCI bus, but behind InfiniBand bridges."""
    return any("SW_MNG" in text for path, text in system.files.items() if path.endswith("/vpd"))


def has_switch(system: System) -> bool:
    return any(device.kind == "0680" for device in system.pci) or needs_subnet_manager(system)


def card_users(system: System) -> list[str]:
    rows = table(system.output("processes"), "pid")
    return list(dict.fromkeys(f"{row.get('process_name')} (pid {row['pid']})" for row in rows))


def grave_xids(log: str) -> dict[str, list[int]]:
    """By the card's PCI address."""
    found: dict[str, set[int]] = {}
    for address, code, text in re.findall(r"Xid \((?:PCI:)?([\w:]+)\): (\d+),(.*)", log):
        if int(code) in _GRAVE_XIDS or re.search(_GRAVE_WORDS, text):
            found.setdefault(address, set()).add(int(code))
    return {address: sorted(codes) for address, codes in found.items()}


def problems(system: System) -> Iterator[Problem]:
    yield from _driver(system)
    for card, row in rows_by_card(map(system.output, [*NVIDIA_QUERIES, "fabric"]), "index").items():
        for cause, fix, is_error in nvidia_faults(row):
            yield Problem("health", cause, fix, is_error, card=card)
        if row.get("mig.mode.current") == "Enabled":
            yield from _mig(card, system.output("instances"))
    for address, codes in grave_xids(system.output("xids")).items():
        cause = f"the card at {address} has logged Xid {', '.join(map(str, codes))} since boot."
        yield Problem("health", cause, RESET, is_error=False)


def _driver(system: System) -> Iterator[Problem]:
    running, on_disk = loaded(system), system.kernels.get(system.kernel)
    differs = running and on_disk and on_disk.version and on_disk.version != running
    if "library version mismatch" in system.output("health"):
        other = f"{on_disk.version}" if differs and on_disk else "another version"
        yield Problem(
            "driver",
            f"module {running} is loaded, and the libraries are {other}: no new engine can start.",
            "Reboot the host, and set accelerator.driver to keep upgrades away.",
        )
    if not running and any(device.driver == "nouveau" for device in system.pci):
        fix = "Blacklist that module and reboot, or set accelerator.driver."
        yield Problem("driver", "nouveau has the cards.", fix)
    is_stopped = system.output("fabric manager").strip() in ("inactive", "failed")
    states = {row.get("fabric.state") for row in table(system.output("fabric"), "index")}
    if running and has_switch(system) and is_stopped and "Completed" not in states:
        yield Problem(
            "fabric",
            "the board has NVSwitches, and nvidia-fabricmanager is not running.",
            f"Install and start its version {running}, or set accelerator.driver.",
        )


def _mig(card: int, listing: str) -> Iterator[Problem]:
    """Where `nvidia-smi -L` has failed, the card may well have instances."""
    found = re.search(rf"(?m)^GPU {card}:.*(\n\s+MIG )?", listing)
    if not (found and found[1]):
        cause = f"card {card} is split by MIG, and shows no instance."
        fix = f"Create some or, for the whole card, run nvidia-smi -i {card} -mig 0."
        yield Problem("health", cause, fix, is_error=bool(found), card=card)
