"""Gaudi's driver: its packages and modules, and what can be wrong with it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from inferfleet.accelerators.system import PciDevice, System
from inferfleet.accelerators.vendor import Recipe, Source, Vendor
from inferfleet.errors import Problem, SettingError
from inferfleet.fleet.versions import parse_version
from inferfleet.probe.devices.cards import table
from inferfleet.probe.devices.health import GAUDI_QUERY, gaudi_faults

VAULT = "https://vault.habana.ai/artifactory"
MODELS = {
    **dict.fromkeys(("1000", "1001", "1010", "1011"), ("HL-205", 32768)),
    "1020": ("HL-225", 98304),
    "1021": ("HL-288E", 98304),
    "1060": ("HL-325", 131072),
    "1063": ("HL-338", 131072),
}
HUGE_PAGE = 2 << 20
# The vendor's formula could otherwise lock up most of a small host's memory.
MOST_HUGE_SHARE = 0.1

_GAUDI3 = ("1060", "1063")
_MODULE = "/sys/module/habanalabs"
# In the order of loading.
_MODULES = ["habanalabs_compat", "habanalabs", "habanalabs_cn", "habanalabs_en", "habanalabs_ib"]
_RUNTIME = "habanalabs-container-runtime"
_ECC = "ecc.errors.uncorrected.volatile.total"


def cards(system: System) -> list[PciDevice]:
    return [device for device in system.pci if device.kind == "1200"]


def loaded(system: System) -> str | None:
    return None if _is_in_tree(system) else system.files.get(f"{_MODULE}/version") or None


def _is_in_tree(system: System) -> bool:
    """The kernel marks every module that is not its own with O."""
    return "O" not in system.files.get(f"{_MODULE}/taint", "O")


def source(system: System, mirror: str | None) -> Source:
    if system.arch == "x86_64" and system.id == "ubuntu" and system.version in ("22.04", "24.04"):
        key = f"{VAULT}/api/gpg/key/public"
        return Source(mirror or f"{VAULT}/debian", (key,), f"{system.codename} main")
    if system.arch == "x86_64" and system.manager == "dnf" and system.version in ("9.4", "9.6"):
        url = mirror or f"{VAULT}/rhel/9/{system.version}"
        keys = (f"{url}/repodata/repomd.xml.key", f"{VAULT}/gaudi-general/keyPairs/primary/public")
        return Source(url, keys)
    raise SettingError(
        f"Intel has no Gaudi packages for {system.title}. "
        "Use Ubuntu 22.04 or 24.04, or RHEL 9.4 or 9.6, on x86_64."
    )


def recipe(system: System, version: str, machine: Mapping[str, Any], engine: str | None) -> Recipe:
    on_apt = system.manager == "apt"
    parts = ("firmware", "rdma-core", "thunk", "firmware-tools", "graph")
    load = _MODULES
    if parse_version(version)[:2] < (1, 21):
        load = ["habanalabs", "habanalabs_cn", "habanalabs_ib", "habanalabs_en"]
    most = int(MOST_HUGE_SHARE * machine["memory_bytes"] / HUGE_PAGE)
    # Podman needs none, and its hook would give every container on the host every card.
    runtime = (_RUNTIME,) if engine == "docker" else ()
    return Recipe(
        packages=(
            "habanalabs-dkms" if on_apt else "habanalabs",
            *(f"habanalabs-{part}" for part in parts),
            *runtime,
        ),
        additions=runtime,
        build_needs=("dkms", "gcc", "make", "libelf-dev" if on_apt else "elfutils-libelf-devel"),
        # For ib_uverbs, which habanalabs_ib cannot load without.
        per_kernel=("linux-modules-extra-",) if on_apt else (),
        load=("ib_uverbs", *load),
        unload=tuple(reversed(_MODULES)),
        huge_pages=min(110 * machine["cores"] + 1, most),
        docker_runtime=("habana", "/usr/bin/habana-container-runtime") if runtime else None,
        purges_first=True,
    )


def problems(system: System) -> Iterator[Problem]:
    if _is_in_tree(system):
        yield Problem(
            "driver",
            "the kernel's own habanalabs module is loaded, not Intel's.",
            "Set accelerator.driver, or run dkms autoinstall and load the module again.",
        )
    yield from _iommu(system)
    for row in table(system.output("health"), "module_id"):
        for cause, fix, _ in gaudi_faults(row):
            yield Problem("health", cause, fix, card=int(row["module_id"]))
    for row in table(system.output("ecc"), "module_id"):
        # Working hosts show some of these.
        if row.get(_ECC, "0") != "0":
            cause = f"card {row['module_id']} counts {row[_ECC]} uncorrected memory errors."
            fix = "If the count grows, reboot the host."
            yield Problem("health", cause, fix, is_error=False, card=int(row["module_id"]))
    flashed = {*re.findall(r"\[SPI\].*?-(\d+\.\d+)\.\d+-fw", system.output("firmware"))}
    driver = ".".join(map(str, parse_version(loaded(system) or "")[:2]))
    if driver and (others := sorted(flashed - {driver})):
        yield Problem(
            "firmware",
            f"the cards' firmware is from {', '.join(others)}, and the driver is {driver}.",
            "If Intel's support matrix asks for it, run hl-fw-loader yourself.",
            is_error=False,
        )


def _iommu(system: System) -> Iterator[Problem]:
    translated = [card for card in cards(system) if (card.iommu or "").startswith("DMA")]
    if translated:
        is_gaudi3 = any(card.device in _GAUDI3 for card in translated)
        yield Problem(
            "iommu",
            "the IOMMU translates the cards' traffic, which can garble answers or crash the host.",
            "Add iommu=pt intel_iommu=on to the kernel's command line, and reboot.",
            is_error=is_gaudi3 and parse_version(system.kernel) >= (6, 8),
        )


VENDOR = Vendor(
    name="habanalabs",
    questions={
        "pci_vendor": "1da3",
        "module": "habanalabs",
        "packages": ["habanalabs*"],
        "devices": "/dev/accel/",
        "files": [f"{_MODULE}/version", f"{_MODULE}/taint"],
        # Apart, as one field that a release does not know would fail the others.
        "commands": {
            "health": GAUDI_QUERY,
            "ecc": ["hl-smi", "-Q", f"module_id,{_ECC}", "-f", "csv"],
            "firmware": ["sh", "-c", "hl-smi -L | grep SPI"],
            "huge pages": ["sysctl", "-n", "vm.nr_hugepages"],
        },
    },
    owns=lambda name, version: name.startswith("habanalabs"),
    cards=cards,
    models=MODELS,
    loaded=loaded,
    source=source,
    recipe=recipe,
    problems=problems,
    container_program=("habana-container-runtime", ("docker",)),
    start_seconds=300,
)
