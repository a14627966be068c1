"""Checks for room on each disk that an image passes through. `size` is its packed layers'."""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from inferfleet.agent.host.system import run
from inferfleet.probe.commands import ask
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import draft_of
from inferfleet.probe.layout import Layout

# Layers unpack to about so many times their size.
UNPACKED = 2


class Need(NamedTuple):
    folder: Path
    size: int
    # What puts that folder elsewhere.
    setting: str


def require_room_to_pull(engine: str, item: str, size: int) -> None:
    _require(item, _needs(engine, size, is_load=False))


def require_room_to_load(layout: Layout, engine: str, item: str, size: int) -> None:
    """The layers first arrive in our store, which may have some from an earlier run."""
    folder = layout.stored("packages", item)
    held = sum(file.stat().st_size for one in (folder, draft_of(folder)) for file in one.glob("*"))
    ours = Need(folder.parent, max(0, size - held), "")
    _require(item, [*_needs(engine, size, is_load=True), ours])


def _needs(engine: str, size: int, is_load: bool) -> list[Need]:
    if engine == "podman":
        store = json.loads(run(engine, "info", "--format=json"))["store"]
        # It stages all layers as they come: packed in a pull, unpacked from a copy of an archive.
        staged = (1 + UNPACKED) * size if is_load else size
        staging = Path(store.get("imageCopyTmpDir") or "/var/tmp")
        return [
            Need(Path(store["graphRoot"]), UNPACKED * size, "graphroot in storage.conf"),
            Need(staging, staged, "image_copy_tmp_dir in containers.conf"),
        ]
    info = json.loads(run(engine, "info", "--format={{json .}}"))
    if not info.get("DockerRootDir"):
        raise Failure(f"docker failed: {' '.join(info.get('ServerErrors') or [])}")
    root = Need(Path(info["DockerRootDir"]), UNPACKED * size, "data-root in daemon.json")
    if ["driver-type", "io.containerd.snapshotter.v1"] not in (info.get("DriverStatus") or []):
        # An archive is first extracted there.
        return [root._replace(size=root.size + size) if is_load else root]
    # containerd's store keeps the packed layers too, and takes no notice of data-root.
    roots, setting = _containerd_roots(info), "root in containerd's config.toml"
    content = roots.get("content", root.folder)
    snapshots = roots.get(info["Driver"], content)
    return [Need(snapshots, root.size, setting), Need(content, size, setting)]


def _containerd_roots(info: dict[str, Any]) -> dict[str, Path]:
    """The folder of each plug-in that names one. Docker tells which containerd only from 27 on."""
    address = (info.get("Containerd") or {}).get("Address") or "/run/containerd/containerd.sock"
    kinds = (f"type==io.containerd.{kind}.v1" for kind in ("content", "snapshotter"))
    said = ask(["ctr", f"--address={address}", "plugins", "list", "--detailed", *kinds])["output"]
    plugins = (re.search(r"ID:\s+(\S+).*\sroot\s+(/[^\n]*)", p, re.S) for p in said.split("Type:"))
    return {plugin[1]: Path(plugin[2].strip()) for plugin in plugins if plugin}


def _require(item: str, needs: list[Need]) -> None:
    disks: dict[int, list[Need]] = {}
    for need in needs:
        disks.setdefault(_existing(need.folder).stat().st_dev, []).append(need)
    faults = []
    for shared in disks.values():
        size = sum(need.size for need in shared)
        free = shutil.disk_usage(_existing(shared[0].folder)).free
        if size > free:
            folders = " and ".join(str(need.folder) for need in shared if need.size)
            settings = " or ".join(dict.fromkeys(need.setting for need in shared if need.setting))
            faults.append(
                f"{item} needs about {size / 1e6:,.0f} MB in {folders}, and that disk has "
                f"{free / 1e6:,.0f} MB free. Make room there, or "
                + (f"name a larger disk with {settings}." if settings else "mount a larger disk.")
            )
    if faults:
        raise Failure("\n".join(faults))


def _existing(folder: Path) -> Path:
    return next(one for one in (folder, *folder.parents) if one.exists())
