"""Holds a replica to its Gaudi cards, at each start: their device nodes change with every boot.

vLLM and TGI name no card to the PyTorch bridge, which then takes the first that it can open,
whatever HABANA_VISIBLE_MODULES says. So the others must be closed to them.

This file is copied to the host and run alone, as root, so it imports nothing of inferfleet:

    confining.py MANIFEST REPLICA unit UNIT               before the engine starts in that unit
    confining.py MANIFEST REPLICA podman|docker WORD...   in place of that program

REPLICA is a number, or "all" for an engine that finds its own cards.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

CARDS = Path("/sys/class/accel")
NODES = Path("/dev/accel")
DRIVERS = Path("/proc/devices")


def indexes() -> dict[int, int]:
    """The N of each module's /dev/accel/accelN. Empty where the driver does not tell."""
    found = {}
    for file in CARDS.glob("accel[0-9]*/device/module_id"):
        with suppress(OSError, ValueError):
            found[int(file.read_text())] = int(file.parent.parent.name[len("accel") :])
    return found


def nodes_of(own: Sequence[int]) -> list[Path]:
    return [NODES / f"{name}{index}" for index in own for name in ("accel", "accel_controlD")]


def device_policy(own: Sequence[int]) -> list[str]:
    """systemd has no list of devices to deny. And a card that comes up later must be closed too."""
    majors = {os.major(node.stat().st_rdev) for node in nodes_of(own)}
    drivers = re.findall(r"(?m)^ *(\d+) ([\w-]+)$", DRIVERS.read_text().partition("Block")[0])
    cards = {name for major, name in drivers if int(major) in majors}
    others = sorted({f"char-{name}" for _, name in drivers if name not in cards})
    allowed = (f"DeviceAllow={device} rw" for device in (*nodes_of(own), *others))
    return ["DevicePolicy=closed", "DeviceAllow=", *allowed]


def container_options(own: Sequence[int], words: Sequence[str]) -> list[str]:
    """container.sh passes every card.

    Habana's runtime, and its hook for Podman, add the cards in HABANA_VISIBLE_DEVICES, and all if
    that is unset. The nodes are named as well, because those that it makes lose their group.
    """
    every_card = (f"--device={NODES}/", "--env=HABANA_VISIBLE_DEVICES=")
    return [
        f"--env=HABANA_VISIBLE_DEVICES={','.join(map(str, own))}",
        *(f"--device={node}" for node in nodes_of(own)),
        *(word for word in words if not word.startswith(every_card)),
    ]


def own_indexes(manifest: str, replica: str) -> list[int]:
    found = indexes()
    if replica == "all":
        return sorted(found.values())
    modules = json.loads(Path(manifest).read_text())["cards"][int(replica)]
    for module in modules:
        if module not in found or not all(map(Path.exists, nodes_of([found[module]]))):
            # As just after a boot. systemd tries again.
            sys.exit(f"card {module} is not up. See hl-smi and dmesg.")
    return [found[module] for module in modules]


def main(manifest: str, replica: str, program: str, *words: str) -> None:
    argv = [program, *words]
    if program == "unit":
        policy = device_policy(own_indexes(manifest, replica))
        argv = ["systemctl", "set-property", "--runtime", *words, *policy]
    elif words[:1] == ("run",):
        argv[2:] = container_options(own_indexes(manifest, replica), words[1:])
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
