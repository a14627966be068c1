"""A host's operating system, kernel and cards, as they bear on a driver. No driver is needed."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.commands import ask
from inferfleet.probe.devices.drop_ins import is_open_to_needrestart, outdated
from inferfleet.probe.devices.usage import taken_cards
from inferfleet.probe.files import link_name, read_text
from inferfleet.probe.host.containers import container_engine, has_old_podman, has_program
from inferfleet.probe.host.packages import installed_packages, package_manager
from inferfleet.probe.layout import (
    BLACKLIST_FILE,
    DOCKER_FILE,
    MODULES_FILE,
    STORES,
    SYSCTL_FILE,
    Layout,
)

PROGRAMS = ("habana-container-runtime", "haproxy", "keepalived", "nft", "nvidia-ctk")
DEVICES = (
    *("/dev/accel/accel*", "/dev/infiniband/uverbs*"),
    *("/dev/nvidia[0-9]*", "/dev/nvidiactl", "/dev/nvidia-uvm"),
)

_SELINUX = Path("/sys/fs/selinux")
_SIGNING_KEYS = ("/var/lib/shim-signed/mok/MOK.der", "/var/lib/dkms/mok.pub")


def describe_system(
    layout: Layout, driver: dict[str, Any] | None, runs_images: bool = True
) -> dict[str, Any]:
    """`driver` holds the arguments of `_driver_facts`, for a host that should have cards."""
    text = read_text(Path("/etc/os-release"))
    release = dict(re.findall(r"""^(\w+)=["']?([^"'\n]*)""", text, re.MULTILINE))
    manager = package_manager(f"{release.get('ID')} {release.get('ID_LIKE')}".split())
    return {
        "id": release.get("ID", "linux"),
        "version": release.get("VERSION_ID", ""),
        "codename": release.get("VERSION_CODENAME", ""),
        "manager": manager,
        "arch": os.uname().machine,
        "kernel": os.uname().release,
        "through_sudo": "SUDO_USER" in os.environ,
        "has_cgroup2": os.path.exists("/sys/fs/cgroup/cgroup.controllers"),
        "programs": list(filter(has_program, PROGRAMS)),
        "container_engine": container_engine(layout, runs_images),
        "has_old_podman": bool(driver) and runs_images and has_old_podman(),
        "confines_haproxy": _confines_haproxy(),
        "is_open_to_needrestart": is_open_to_needrestart(layout),
        **(_driver_facts(layout, manager, **driver) if driver else {}),
    }


def describe_folders(layout: Layout) -> dict[str, dict[str, Any]]:
    """What the root folder, named "", and those in it allow. Each may be a disk of its own."""
    found = {}
    for name in ("", "services", *STORES):
        path = layout.root / name
        nearest = next(one for one in (path, *path.parents) if os.path.exists(one))
        flags = os.statvfs(nearest).f_flag
        found[name] = {
            "path": str(nearest),
            "is_read_only": bool(flags & os.ST_RDONLY),
            "is_noexec": bool(flags & os.ST_NOEXEC),
            "is_writable": nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK),
        }
    return found


def boot_id(layout: Layout) -> str:
    return read_text(Path("/proc/sys/kernel/random/boot_id")).strip()


def loaded_modules() -> list[str]:
    return sorted(path.parent.name for path in Path("/sys/module").glob("*/initstate"))


def device_nodes() -> list[str]:
    return sorted(path for pattern in DEVICES for path in glob.glob(pattern))


def device_group(path: str) -> int | None:
    """The group that the engine's account can join to use a device that is not open to all."""
    status = os.stat(path)
    is_for_group = stat.S_IMODE(status.st_mode) & 0o066 == 0o060
    return status.st_gid if is_for_group and status.st_gid else None


def _confines_haproxy() -> bool:
    """A boolean reads as its present value, then its pending one. A site's own build is free."""
    is_enforcing = _text(_SELINUX / "enforce") == "1"
    is_held = is_enforcing and _text(_SELINUX / "booleans/haproxy_connect_any").startswith("0")
    return is_held and not glob.glob("/usr/local/*bin/haproxy")


def _driver_facts(
    layout: Layout,
    manager: str | None,
    pci_vendor: str,
    module: str,
    packages: Sequence[str],
    devices: str,
    files: Sequence[str],
    commands: dict[str, Sequence[str]],
) -> dict[str, Any]:
    patterns = [*files, MODULES_FILE, BLACKLIST_FILE, SYSCTL_FILE, DOCKER_FILE]
    paths = sorted(path for pattern in patterns for path in glob.glob(pattern))
    nodes = (path for path in device_nodes() if path.startswith(devices))
    return {
        "pci": _pci_devices(pci_vendor),
        "modules": loaded_modules(),
        "kernels": {kernel: _module_of(kernel, module) for kernel in _bootable_kernels()},
        "packages": installed_packages(manager, packages),
        "refuses_modules": _refuses_unsigned_modules(),
        "closed_devices": [path for path in nodes if not _can_be_opened(layout, path)],
        "taken_cards": taken_cards(layout),
        "outdated_drop_ins": outdated(layout),
        "files": {path: _text(Path(path)) for path in paths},
        "answers": _ask_all(commands),
    }


def _ask_all(commands: dict[str, Sequence[str]]) -> dict[str, Any]:
    """At once: on a sick card, each would wait out its time."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(commands)) as pool:
        return dict(zip(commands, pool.map(ask, commands.values())))


def _text(path: Path) -> str:
    with suppress(OSError):
        return read_text(path).strip()
    return ""


def _pci_devices(vendor: str) -> list[dict[str, Any]]:
    return [
        {
            "address": folder.name,
            "device": _text(folder / "device").removeprefix("0x"),
            "kind": _text(folder / "class")[2:6],
            "driver": link_name(folder / "driver"),
            "iommu": _text(folder / "iommu_group/type") or None,
        }
        for folder in sorted(Path("/sys/bus/pci/devices").glob("*"))
        if _text(folder / "vendor") == f"0x{vendor}"
    ]


def _bootable_kernels() -> list[str]:
    names = (path.name.removeprefix("vmlinuz-") for path in Path("/boot").glob("vmlinuz-*"))
    return sorted(name for name in names if os.path.isdir(f"/lib/modules/{name}"))


def _module_of(kernel: str, module: str) -> dict[str, str]:
    """Debian's packaging renames the file, and only modprobe is told."""
    for name in (module, f"{module}-current", f"{module}-current-open"):
        reply = ask(["modinfo", "-k", kernel, name])
        if reply["status"] == 0:
            return dict(re.findall(r"^(filename|version):\s*(\S+)", reply["output"], re.MULTILINE))
    return {}


def _refuses_unsigned_modules() -> bool:
    """Secure Boot is on, and knows no key that DKMS could sign with."""

    def is_set(name: str) -> bool:
        variables = Path("/sys/firmware/efi/efivars").glob(f"{name}-*")
        return any(_text(variable).endswith("\x01") for variable in variables)

    if not is_set("SecureBoot") or is_set("MokSBStateRT"):
        return False
    keys = filter(os.path.exists, _SIGNING_KEYS)
    return not any("already enrolled" in ask(["mokutil", "-t", key])["output"] for key in keys)


def _can_be_opened(layout: Layout, path: str) -> bool:
    if layout.supervisor != "systemd":
        return os.access(path, os.R_OK | os.W_OK)
    # The site may have given our account the device, or an entry in its access list.
    with suppress(OSError):
        if os.stat(path).st_uid or os.getxattr(path, "system.posix_acl_access"):
            return True
    return os.stat(path).st_mode & 0o006 == 0o006 or device_group(path) is not None
