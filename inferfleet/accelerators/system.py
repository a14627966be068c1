"""The probe's description of a host's system (probe/host/system.py), as planning reads it."""

from typing import Any

from pydantic import BaseModel


class PciDevice(BaseModel, defer_build=True):
    address: str
    device: str
    # The PCI class.
    kind: str
    driver: str | None = None
    # "identity" when the IOMMU passes its traffic through; None without an IOMMU.
    iommu: str | None = None


class Package(BaseModel, defer_build=True):
    version: str
    held: bool = False
    # False after an installation that was cut short.
    whole: bool = True

    @property
    def upstream(self) -> str:
        """Its version without the epoch."""
        return self.version.rpartition(":")[2]


class Module(BaseModel, defer_build=True):
    filename: str | None = None
    version: str | None = None


class System(BaseModel, defer_build=True):
    id: str = "linux"
    version: str = ""
    codename: str = ""
    # "apt" or "dnf".
    manager: str | None = None
    arch: str = "x86_64"
    kernel: str = ""
    through_sudo: bool = False
    has_cgroup2: bool = False
    programs: list[str] = []
    container_engine: str | None = None

    # The rest is asked only of a host that should have cards, and only about their vendor.
    pci: list[PciDevice] = []
    modules: list[str] = []
    # The module that each bootable kernel would load.
    kernels: dict[str, Module] = {}
    packages: dict[str, Package] = {}
    refuses_modules: bool = False
    has_old_podman: bool = False
    closed_devices: list[str] = []
    files: dict[str, str] = {}
    answers: dict[str, dict[str, Any]] = {}

    # Whether SELinux holds the distribution's HAProxy to a few ports.
    confines_haproxy: bool = False
    # Whether needrestart, were it installed, would restart our units.
    is_open_to_needrestart: bool = False
    # By service, the Gaudi modules that each replica has open.
    taken_cards: dict[str, list[list[int]]] = {}
    # The services whose units lack what gives them their cards.
    outdated_drop_ins: list[str] = []

    @property
    def title(self) -> str:
        return f"{self.id} {self.version} on {self.arch}"

    @property
    def chosen_engine(self) -> str:
        """The container engine that it has, or would get. Ubuntu 22.04's Podman is too old."""
        is_jammy = (self.id, self.version) == ("ubuntu", "22.04")
        return self.container_engine or ("docker" if is_jammy else "podman")

    def output(self, name: str) -> str:
        return str(self.answers.get(name, {}).get("output", ""))
