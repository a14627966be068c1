"""NVIDIA's driver, from its CUDA repository: the packages for computing, and no desktop."""

import re
from collections.abc import Mapping
from typing import Any

from inferfleet.accelerators import nvidia_health
from inferfleet.accelerators.nvidia_health import has_switch, loaded, needs_subnet_manager
from inferfleet.accelerators.system import PciDevice, System
from inferfleet.accelerators.vendor import Recipe, Source, Vendor
from inferfleet.errors import SettingError
from inferfleet.fleet.versions import parse_version

REPOSITORIES = "https://developer.download.nvidia.com/compute/cuda/repos"
KEYS = {
    **dict.fromkeys(("ubuntu2204", "ubuntu2404", "debian12"), "3bf863cc.pub"),
    "ubuntu2604": "cuda-archive-keyring.gpg",
    "debian13": "8793F200.pub",
    **dict.fromkeys(("rhel8", "rhel9"), "D42D0685.pub"),
    "rhel10": "CDF6BA43.pub",
}
MODELS = {
    "1eb8": ("T4", 15360),
    **dict.fromkeys(("20b0", "20f1"), ("A100", 40960)),
    **dict.fromkeys(("20b2", "20b5", "20f3", "20f5"), ("A100", 81920)),
    **dict.fromkeys(("2236", "2237"), ("A10", 23028)),
    "27b8": ("L4", 23034),
    **dict.fromkeys(("26b5", "26b9"), ("L40", 46068)),
    **dict.fromkeys(("2324", "2330", "2331"), ("H100", 81559)),
    **dict.fromkeys(("2335", "233b"), ("H200", 143771)),
    "2901": ("B200", 183359),
}
# The open modules work from Turing on, whose PCI ids begin here.
FIRST_OPEN_ID = 0x1E00

_FOLDERS = {"x86_64": "x86_64", "aarch64": "sbsa"}
_UNLOAD = ("nvidia_peermem", "nvidia_fs", "nvidia_uvm", "nvidia_drm", "nvidia_modeset", "nvidia")
_TOOLKIT = (
    *("nvidia-container-toolkit", "nvidia-container-toolkit-base"),
    *("libnvidia-container-tools", "libnvidia-container1"),
)


def cards(system: System) -> list[PciDevice]:
    return [device for device in system.pci if device.kind in ("0300", "0302")]


def source(system: System, mirror: str | None) -> Source:
    name = system.id + system.version.replace(".", "")
    if system.manager == "dnf" and system.id != "fedora":
        name = "rhel" + system.version.partition(".")[0]
    if name not in KEYS or system.arch not in _FOLDERS:
        raise SettingError(
            f"NVIDIA has no packages for {system.title}. "
            "Use Ubuntu 22.04, 24.04 or 26.04, Debian 12 or 13, or the RHEL family from 8 to 10."
        )
    url = mirror or f"{REPOSITORIES}/{name}/{_FOLDERS[system.arch]}"
    return Source(url, (f"{url}/{KEYS[name]}",))


def recipe(system: System, version: str, machine: Mapping[str, Any], engine: str | None) -> Recipe:
    branch = parse_version(version)[0]
    tools, build_needs = list(_TOOLKIT if engine else ()), ["dkms", "gcc", "make"]
    load, services, fabric = ["nvidia", "nvidia_uvm"], ["nvidia-persistenced"], []
    if has_switch(system):
        fabric.append(_fabric_manager(system, branch))
        services.append("nvidia-fabricmanager")
    if needs_subnet_manager(system):
        tools.append("nvlsm")
        build_needs.append("infiniband-diags")
        load.append("ib_umad")
    return Recipe(
        packages=(*_packages(system, branch), *fabric),
        additions=tuple(fabric),
        tools=tuple(tools),
        build_needs=tuple(build_needs),
        load=tuple(load),
        unload=_UNLOAD,
        services=tuple(services),
        blacklist=("nouveau",),
        # On Ubuntu it was part of nvidia-compute-utils, until some release before 580.
        if_offered=("nvidia-persistenced",),
        docker_tool=_TOOLKIT[0] if engine == "docker" else None,
    )


def _packages(system: System, branch: int) -> tuple[str, ...]:
    is_open = all(int(card.device, 16) >= FIRST_OPEN_ID for card in cards(system))
    if system.manager == "dnf":
        module = "kmod-nvidia-open-dkms" if is_open else "kmod-nvidia-latest-dkms"
        return module, "nvidia-driver-cuda", "nvidia-persistenced", "nvidia-modprobe"
    flavour = "-open" if is_open else ""
    if system.id == "debian":
        return f"nvidia-kernel{flavour}-dkms", "nvidia-driver-cuda", "nvidia-persistenced"
    if branch >= 590:
        return f"nvidia-dkms{flavour}", "libnvidia-compute", "nvidia-persistenced"
    parts = ("libnvidia-compute", "libnvidia-cfg1", "nvidia-utils", "nvidia-compute-utils")
    return f"nvidia-dkms-{branch}{flavour}", *(f"{part}-{branch}" for part in parts)


def _fabric_manager(system: System, branch: int) -> str:
    if branch >= 580:
        return "nvidia-fabricmanager"
    return f"nvidia-fabricmanager-{branch}" if system.manager == "apt" else "nvidia-fabric-manager"


VENDOR = Vendor(
    name="nvidia",
    questions={
        "pci_vendor": "10de",
        "module": "nvidia",
        "packages": ["*nvidia*", "cuda-drivers*", "libcuda*", "libnv*", "libxnvctrl*", "nvlsm"],
        "devices": "/dev/nvidia",
        "files": nvidia_health.FILES,
        "commands": nvidia_health.COMMANDS,
    },
    # The toolkit's and CUDA's own packages have versions such as 1.18.0 and 13.0.1.
    owns=lambda name, version: bool(re.match(r"[4-9]\d\d\.\d", version)),
    cards=cards,
    models=MODELS,
    loaded=loaded,
    source=source,
    recipe=recipe,
    problems=nvidia_health.problems,
    card_users=nvidia_health.card_users,
    holders=("nvidia-dcgm", "nvidia-imex", "nvidia-fabricmanager", "nvidia-persistenced"),
    container_program=("nvidia-ctk", ("docker", "podman")),
)
