"""Reads the checkpoints to which a service can be reverted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from inferfleet.probe.files import link_name, read_json, read_manifest
from inferfleet.probe.layout import LAST, OPEN, ServiceFolder

CHECKPOINT_FORMAT = 1
RECORD = "checkpoint.json"


def describe(service: ServiceFolder) -> dict[str, Any]:
    """A checkpoint of the service as it is. One that never passed gives way to one that did."""
    current, previous = link_name(service.current), link_name(service.previous)
    state = service.state()
    proof = state.get("proof") or latest_proof(service, current)
    if previous and not proof:
        return {**_of_previous(service), "current": current}
    return {
        "current": current,
        "release": current,
        "previous": previous,
        "proof": proof,
        "state": state,
    }


def read_checkpoint(service: ServiceFolder, which: str) -> dict[str, Any]:
    """Empty if there is none. A host that keeps no checkpoints yet has its link to go by."""
    record = read_json(service.checkpoint(which) / RECORD)
    if not record and which == LAST and link_name(service.previous):
        return _of_previous(service)
    return record


def release_folder(service: ServiceFolder, which: str) -> Path:
    """The checkpoint's own copy: a release's files change with its cards and their driver."""
    copy = service.checkpoint(which) / "release"
    return copy if copy.is_dir() else service.release(read_checkpoint(service, which)["release"])


def show_checkpoint(service: ServiceFolder, which: str) -> dict[str, Any] | None:
    """With the proof and the manifest that it refers to."""
    record = read_checkpoint(service, which)
    if not record:
        return None
    key, release = record["proof"], record["release"]
    manifest = read_manifest(release_folder(service, which)) if release else {}
    if release and not manifest:
        manifest = record["state"].get("manifest", {})
    if which == OPEN and not manifest:
        # Nothing can be compared with a release that is not known.
        key = None
    return {
        **record,
        "which": which,
        "has_same_secrets": service.saved_secrets(which) == service.secrets(),
        "proof": service.read_proof(key) or None,
        "manifest": manifest,
    }


def latest_proof(service: ServiceFolder, release: str | None) -> str | None:
    proofs = map(read_json, service.path.glob("proofs/*/proof.json"))
    own = [(p.get("began", ""), p["key"]) for p in proofs if p and p["release"] == release]
    return str(max(own)[1]) if own else None


def _of_previous(service: ServiceFolder) -> dict[str, Any]:
    state, previous = service.state(), link_name(service.previous)
    proof = latest_proof(service, previous)
    origin = {key: state.get(key) for key in ("fleet", "supervisord")}
    return {
        "current": previous,
        "release": previous,
        "previous": None,
        "proof": proof,
        "state": {**origin, "pin": state.get("previous_pin"), "proof": proof},
    }
