"""Notes how a service was before a rollout touched it, and reverts it to that state."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferfleet.agent.host import reserve
from inferfleet.agent.host.account import hide_from_others
from inferfleet.agent.host.system import commit, delete, make_folder, rename, write_file, write_json
from inferfleet.agent.service import lifecycle, secret_names
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import draft_of, exports, link_name, read_json, read_manifest, read_text
from inferfleet.probe.layout import ENDED, LAST, OLDER, OPEN, Layout, ServiceFolder
from inferfleet.probe.records import item_paths
from inferfleet.probe.service.checkpoints import (
    CHECKPOINT_FORMAT,
    RECORD,
    describe,
    read_checkpoint,
    release_folder,
    show_checkpoint,
)
from inferfleet.probe.service.damage import start_damage

_SECRETS = "secrets.env"
_ORIGIN = ("fleet", "supervisord", "pin", "revision", "cache")


def open_checkpoint(
    layout: Layout, name: str, kind: str, rollout: str, driver: str | None, running: bool
) -> dict[str, Any] | None:
    """One that an interrupted run has opened stays: that is where a failure must lead back to."""
    service = layout.service(name)
    folder = service.checkpoint(OPEN)
    if kind != "rollback":
        reserve.keep_reserve(layout)
    if record := read_checkpoint(service, OPEN):
        write_json(folder / RECORD, {**record, "kind": kind, "rollout": rollout})
        return show_checkpoint(service, OPEN)
    if last := read_checkpoint(service, LAST):
        # It may have been made of the link `previous`, which is about to move.
        write_json(service.checkpoint(LAST) / RECORD, {"format": CHECKPOINT_FORMAT, **last})
    record = {"format": CHECKPOINT_FORMAT, "kind": kind, "rollout": rollout, **_describe(service)}
    draft = draft_of(folder)
    for path in (folder, draft):
        delete(path)
    make_folder(draft, 0o700)
    if record["release"] and service.release(record["release"]).is_dir():
        _copy(service.release(record["release"]), draft / "release")
    write_file(draft / _SECRETS, read_text(service.secrets_file).encode(), mode=0o600)
    write_json(draft / RECORD, {**record, "driver": driver, "running": running})
    commit(draft, folder)
    return show_checkpoint(service, OPEN)


def _describe(service: ServiceFolder) -> dict[str, Any]:
    record = describe(service)
    if record["release"] != record["current"]:
        earlier = service.release(record["release"])
        if not secret_names.drops_key(service, earlier, secret_names.names_in(earlier)):
            return record
        # A release without a proof is better than one without the key.
        record |= {"release": record["current"], "previous": link_name(service.previous)}
        record |= {"proof": None, "state": service.state()}
    record["state"][secret_names.NAMES] = secret_names.names_now(service)
    return record


def close_checkpoint(
    layout: Layout, name: str, keep: bool, ended: Sequence[str] | None, earlier: int = 1
) -> None:
    """With `keep`, it becomes what a rollback returns to. `ended` is a rollout that succeeded.

    The checkpoints of so many `earlier` releases stay.
    """
    service = layout.service(name)
    folder, last = service.checkpoint(OPEN), service.checkpoint(LAST)
    if ended:
        write_json(service.checkpoint(ENDED), {"ended": ended})
    if keep and folder.exists():
        if earlier > 1 and (record := read_json(last / RECORD)).get("proof"):
            _discard(older := service.checkpoint(OLDER + record["release"]))
            rename(last, older)
        _discard(last)
        rename(folder, last)
    _discard(folder)
    delete(last / _SECRETS)
    _forget_older(service, earlier)


def _forget_older(service: ServiceFolder, earlier: int) -> None:
    records = {which: read_checkpoint(service, which) for which in service.older_checkpoints()}
    kept = {None, link_name(service.current), read_checkpoint(service, LAST).get("release")}
    for which in sorted(records, key=lambda one: -records[one].get("state", {}).get("started", 0)):
        if records[which].get("release") in kept or len(kept - {None}) > earlier:
            _discard(service.checkpoint(which))
        else:
            kept.add(records[which]["release"])


def check_return(layout: Layout, name: str, which: str) -> None:
    """Fail unless `go_back` has all that it needs."""
    service = layout.service(name)
    release, folder = read_checkpoint(service, which)["release"], release_folder(service, which)
    manifest = read_manifest(folder)
    missing = [] if manifest else [f"releases/{release}"]
    missing += lifecycle.lacking(layout, item_paths(manifest))
    paths = (manifest.get("model", {}).get("folder"), manifest.get("runtime", {}).get("path"))
    missing += [path for path in paths if path and not os.path.exists(path)]
    missing += [path for path in manifest.get("volumes", ()) if not os.path.exists(path)]
    if missing:
        raise Failure(f"release {release} needs {missing[0]}, which is no longer on the host.")
    if damage := start_damage(service, folder):
        raise Failure(f"release {release} could not start, as {damage}.")
    secret_names.secrets_for(service, which, old_secrets=False)
    require_key(layout, name, which)


def require_key(layout: Layout, name: str, which: str) -> None:
    """Fail if the service has an API key, and the checkpoint's release is not known to."""
    service = layout.service(name)
    release = read_checkpoint(service, which)["release"]
    names = secret_names.names_at(service, which)
    if not secret_names.drops_key(service, release_folder(service, which), names):
        return
    if names is None:
        raise Failure(f"release {release} has no record of an api_key, and could let anyone in.")
    raise Failure(f"release {release} is from before api_key, and would let anyone in.")


def go_back(layout: Layout, name: str, which: str, old_secrets: bool) -> bool:
    """Stop what runs, and make the checkpoint's release the one to start.

    Returns whether that takes an API key away, as when the rollout that failed was to add one.
    """
    service = layout.service(name)
    record, folder = read_checkpoint(service, which), release_folder(service, which)
    secrets = secret_names.secrets_for(service, which, old_secrets)
    names = secret_names.names_at(service, which)
    drops_key = secret_names.drops_key(service, folder, list(secrets) if names is None else names)
    reserve.release_room(layout, reserve.RESTART_BYTES, keep=0)
    release = record["release"]
    staged = service.staged(release)
    draft = draft_of(staged)
    delete(staged.parent)
    _copy(folder, draft)
    if (draft / "files").is_dir():
        hide_from_others(layout, draft / "files")
    commit(draft, staged)
    origin = {key: record["state"].get(key) for key in _ORIGIN} | {secret_names.NAMES: names}
    needs = item_paths(read_manifest(folder))
    lifecycle.install(layout, name, release, exports(secrets), needs, origin, is_staged=True)
    return drops_key


def _copy(release: Path, copy: Path) -> None:
    """By hard links, as a release's files are replaced and never written to."""
    shutil.copytree(release, copy, symlinks=True, copy_function=os.link)


def _discard(folder: Path) -> None:
    """So that half of it never passes for the whole."""
    delete(draft_of(folder))
    if folder.exists():
        rename(folder, draft_of(folder))
        delete(draft_of(folder))
