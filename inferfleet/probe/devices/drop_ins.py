"""What a systemd host needs beside our units: the cards made ready, and needrestart kept away.

None of it is part of a release. So it restarts nothing, and serves releases that are on the host
already. A drop-in takes effect at the next start.
"""

from __future__ import annotations

import inspect
import os
import shlex
import sys
from pathlib import Path

from inferfleet.probe.commands import SYSTEM_PATH
from inferfleet.probe.devices import confining
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import UNIT_FOLDER, Layout, ServiceFolder

NEEDRESTART_FILE = Path("/etc/needrestart/conf.d/inferfleet.conf")
NEEDRESTART_RULE = """\
# Written by inferfleet. After an upgrade of a library, needrestart would restart every engine and
# gateway at once, undrained. inferfleet restart does that in waves.
$nrconf{override_rc}{qr(^inferfleet-)} = 0;
"""
ENGINES = ("docker", "podman")

_NVIDIA_NODES = """\
#!/bin/sh
# Written by inferfleet. NVIDIA's modules make no device nodes: the first program to need them does,
# which a container cannot.
timeout 60 nvidia-smi -L >/dev/null
[ -e /dev/nvidia-uvm ] || nvidia-modprobe -u -c=0 || {
    # As that would, where it is not installed.
    modprobe nvidia-uvm
    major=$(awk '$2 == "nvidia-uvm" { print $1 }' /proc/devices)
    [ -n "$major" ] && mknod -m 666 /dev/nvidia-uvm c "$major" 0 &&
        mknod -m 666 /dev/nvidia-uvm-tools c "$major" 1
}
"""


def card_files(service: ServiceFolder) -> dict[Path, str]:
    """For the current release, with the drop-in last. An empty text stands for no file."""
    folder, manifest = scripts_of(service), service.manifest()
    has_image = "image" in manifest.get("runtime", {})
    # On `@local` our own Python may lie in an environment that does not last.
    paths = (f"{folder}/python3" for folder in SYSTEM_PATH.split(":"))
    python = next((path for path in paths if os.access(path, os.X_OK)), sys.executable)
    confine = [python, "-I", "-S", str(folder / "confining.py")]
    confine.append(str(service.current / "release.json"))
    files, settings = {}, ""
    on_gaudi = _sets(service, "HABANA_VISIBLE_MODULES", "HPU_VISIBLE_DEVICES")
    is_confined = may_stray(service) and bool(confining.indexes())
    if has_image and on_gaudi:
        # Habana's runtime gives the nodes to root's group, whatever the host has.
        is_for_group = any(not n.stat().st_mode & 0o002 for n in confining.NODES.glob("accel*"))
        if is_confined or (is_for_group and confining.indexes()):
            replica = "%i" if is_confined else "all"
            files = {folder / engine: _shim(confine, engine) for engine in ENGINES}
            settings = f"Environment=PATH={folder}:{SYSTEM_PATH} INFERFLEET_CARDS_OF={replica}"
    elif is_confined:
        settings = f"ExecStartPre=+{shlex.join(confine)} %i unit %n"
    if settings:
        files[folder / "confining.py"] = inspect.getsource(confining)
    elif _sets(service, "CUDA_VISIBLE_DEVICES") and not on_gaudi:
        files[folder / "nvidia-nodes.sh"] = _NVIDIA_NODES
        settings = f"ExecStartPre=-+{folder}/nvidia-nodes.sh"
    drop_in = f"# Written by inferfleet, to give each replica its cards.\n[Service]\n{settings}\n"
    return {**files, drop_in_of(service): settings and drop_in}


def scripts_of(service: ServiceFolder) -> Path:
    return service.path / "cards"


def drop_in_of(service: ServiceFolder) -> Path:
    return UNIT_FOLDER / f"{service.unit('')}.d" / "inferfleet-cards.conf"


def may_stray(service: ServiceFolder) -> bool:
    """Whether it has part of a Gaudi host, and an engine that may take any free card."""
    if not _sets(service, "HABANA_VISIBLE_MODULES"):
        return False
    return set(service.manifest()["cards"][0]) != set(confining.indexes())


def outdated(layout: Layout) -> list[str]:
    """The services whose `card_files` are not in place."""
    if layout.supervisor != "systemd":
        return []
    return [
        service.name
        for service in layout.services()
        if service.unit_file.exists()
        and any(read_text(path) != text for path, text in card_files(service).items())
    ]


def is_open_to_needrestart(layout: Layout) -> bool:
    """Even where that is not installed: it would read the rule from its first run on."""
    return layout.supervisor == "systemd" and read_text(NEEDRESTART_FILE) != NEEDRESTART_RULE


def _sets(service: ServiceFolder, *variables: str) -> bool:
    """A release does not name its kind of card, but its launch script selects them."""
    script = read_text(service.current / "launch-0.sh") if service.manifest().get("cards") else ""
    return any(f"{variable}=" in script for variable in variables)


def _shim(confine: list[str], engine: str) -> str:
    return (
        f"#!/bin/sh\n# Written by inferfleet. Runs {engine} with one replica's cards.\n"
        f'PATH={SYSTEM_PATH} exec {shlex.join(confine)} "$INFERFLEET_CARDS_OF" {engine} "$@"\n'
    )
