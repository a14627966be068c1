"""A driver's modules, services and settings, and the reboot that some changes require."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from pathlib import Path

from inferfleet.agent.host.system import run, write_file, write_json
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_json, read_text
from inferfleet.probe.host.containers import has_program
from inferfleet.probe.host.system import loaded_modules
from inferfleet.probe.layout import BLACKLIST_FILE, DOCKER_FILE, Layout

# The services that were stopped to unload the module, for `load` to start, in any run of this boot.
_STOPPED = Path("/run/inferfleet-stopped.json")


def unload(layout: Layout, services: Sequence[str], modules: Sequence[str]) -> str | None:
    """Returns why a module stays. Then the host is left as it was."""
    active = [name for name in services if _is_active(name)]
    for name in active:
        run("systemctl", "stop", name)
    gone: list[str] = []
    for module in modules:
        try:
            # One that goes takes along those that only it was using.
            if module in loaded_modules():
                run("modprobe", "--remove", module)
                gone.insert(0, module)
        except Failure as failure:
            for name in gone:
                run("modprobe", name, check=False)
            for name in reversed(active):
                run("systemctl", "start", name, check=False)
            return str(failure)
    earlier = read_json(_STOPPED).get("services", [])
    write_json(_STOPPED, {"services": list(dict.fromkeys([*earlier, *reversed(active)]))})
    return None


def load(layout: Layout, modules: Sequence[str], services: Sequence[str]) -> None:
    for module in modules:
        run("modprobe", module)
    # Ubuntu's nvidia-persistenced has no [Install] section, which enable only remarks on.
    for name in services:
        run("systemctl", "enable", "--now", name)
    for name in read_json(_STOPPED).get("services", []):
        run("systemctl", "start", name, check=False)
    _STOPPED.unlink(missing_ok=True)


def build_modules(layout: Layout, kernels: list[str]) -> None:
    """The vendors' packages build only for the running kernel. `check` tells of a failure here."""
    for kernel in kernels:
        run("dkms", "autoinstall", "-k", kernel, check=False)


def configure(
    layout: Layout,
    files: dict[str, str],
    huge_pages: int,
    docker_runtime: Sequence[str] | None,
    restarts_docker: bool = False,
) -> bool:
    """Returns whether Docker is still to be restarted, which would stop the site's containers."""
    changed = [path for path, text in files.items() if read_text(Path(path)) != text]
    for path in changed:
        write_file(Path(path), files[path].encode())
    # Or the blacklisted module would still be loaded from the initial RAM disk.
    if BLACKLIST_FILE in changed and has_program("update-initramfs"):
        run("update-initramfs", "-u", "-k", "all")
    elif BLACKLIST_FILE in changed and has_program("dracut"):
        run("dracut", "--force", "--regenerate-all")
    if huge_pages:
        run("sysctl", "-w", f"vm.nr_hugepages={huge_pages}")
    if docker_runtime:
        _tell_docker(*docker_runtime)
    if not (restarts_docker and _is_active("docker")):
        return False
    if run("docker", "ps", "--quiet").strip():
        return True
    run("systemctl", "restart", "docker")
    return False


def reboot(layout: Layout) -> None:
    """A moment later, so that the reply gets out."""
    run("systemd-run", "--on-active=1", "--timer-property=AccuracySec=100ms", "systemctl", "reboot")


def await_boot(layout: Layout) -> None:
    """Before systemd 240, as on RHEL 8, --wait does nothing."""
    argv = ("systemctl", "is-system-running", "--wait")
    while run(*argv, check=False).strip() in ("initializing", "starting"):
        time.sleep(1)


def _tell_docker(name: str, path: str) -> None:
    """A reload takes in a new runtime. A restart would stop the site's own containers."""
    try:
        settings = dict(json.loads(read_text(Path(DOCKER_FILE)).strip() or "{}"))
    except (ValueError, TypeError) as error:
        raise Failure(f"{DOCKER_FILE} is not a JSON object ({error}). Correct it.") from None
    if settings.setdefault("runtimes", {}).get(name, {}).get("path") != path:
        settings["runtimes"][name] = {"path": path, "runtimeArgs": []}
        write_json(Path(DOCKER_FILE), settings)
        if _is_active("docker"):
            run("systemctl", "reload", "docker")


def _is_active(service: str) -> bool:
    return run("systemctl", "is-active", service, check=False).strip() == "active"
