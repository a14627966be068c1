"""Which of Podman and Docker a host has, and the images in it."""

from __future__ import annotations

import os
import re

from inferfleet.probe.commands import SYSTEM_PATH, ask
from inferfleet.probe.files import finished_items
from inferfleet.probe.layout import IMAGE_NAME, Layout

# Even a question makes Podman set up its storage, so it is asked only once it has some.
_PODMAN_FILES = ("/var/lib/containers/storage", "/run/containers/storage", "/run/libpod")


def has_program(name: str) -> bool:
    return any(os.access(f"{folder}/{name}", os.X_OK) for folder in SYSTEM_PATH.split(":"))


def container_engine(layout: Layout, is_needed: bool = True) -> str | None:
    """The one that holds our images; else Podman, which needs no daemon, unless it is old.

    Asking Podman its age takes as long as the rest of a survey, so that is only done if need be.
    """
    engines = [name for name in ("podman", "docker") if has_program(name)]
    used = finished_items(layout.root / "images")
    if held := [name for name in engines if name in used]:
        return held[0]
    if len(engines) == 2 and is_needed and has_old_podman():
        return "docker"
    return engines[0] if engines else None


def has_old_podman() -> bool:
    """Before 4.1 it cannot take a vendor's description of the devices (CDI)."""
    said = ask(["podman", "--version"])["output"] if has_program("podman") else ""
    return bool(re.search(r"version ([1-3]\.|4\.0\.)", said))


def our_images(layout: Layout) -> list[str]:
    engine = container_engine(layout, is_needed=False)
    if not engine or not (layout.root / "images" / engine).exists():
        return []
    listed = ask([engine, "images", "--format={{.Repository}}:{{.Tag}}"])["output"].split()
    return sorted(name.partition(":")[2] for name in listed if name.startswith(f"{IMAGE_NAME}:"))


def image_id(layout: Layout, name: str) -> str | None:
    engine = container_engine(layout)
    if not engine or (engine == "podman" and not any(map(os.path.exists, _PODMAN_FILES))):
        return None
    reply = ask([engine, "image", "inspect", "--format={{.Id}}", name])
    return str(reply["output"]).strip().removeprefix("sha256:") if reply["status"] == 0 else None
