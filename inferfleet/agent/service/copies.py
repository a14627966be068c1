"""Copies a checkpoint to a host that never ran its release."""

from __future__ import annotations

import base64
import os
from typing import Any

from inferfleet.agent.host.system import make_folder, write_json
from inferfleet.agent.service import lifecycle, secret_names
from inferfleet.probe.layout import MARKER, OLDER, Layout
from inferfleet.probe.records import Proof
from inferfleet.probe.service.checkpoints import (
    CHECKPOINT_FORMAT,
    RECORD,
    read_checkpoint,
    release_folder,
)


def export_checkpoint(layout: Layout, name: str, which: str | None) -> dict[str, Any]:
    """Its state, and its release's files with whether each is executable. None is what runs."""
    service = layout.service(name)
    if which:
        folder, state = release_folder(service, which), read_checkpoint(service, which)["state"]
        names = secret_names.names_at(service, which)
    else:
        folder, state, names = service.current, service.state(), secret_names.names_now(service)
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != MARKER)
    files = {
        str(path.relative_to(folder)): (
            base64.b64encode(path.read_bytes()).decode(),
            os.access(path, os.X_OK),
        )
        for path in paths
    }
    return {"state": {**state, secret_names.NAMES: names}, "files": files}


def import_checkpoint(layout: Layout, name: str, state: dict[str, Any], proof: Proof) -> None:
    """For a release that has been written here."""
    service, release = layout.service(name), proof["release"]
    lifecycle.store_proof(layout, name, proof)
    own = {key: service.state().get(key) for key in ("fleet", "supervisord")}
    record = {"current": None, "release": release, "proof": proof["key"], "state": state | own}
    make_folder(folder := service.checkpoint(OLDER + release), 0o700)
    write_json(folder / RECORD, {"format": CHECKPOINT_FORMAT, **record})
