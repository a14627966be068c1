"""Receives a release. Its folder gets its name only once it is whole."""

from __future__ import annotations

from typing import Any

from inferfleet.agent.host.account import hide_from_others
from inferfleet.agent.host.system import commit, delete, make_folder, write_json
from inferfleet.agent.rpc.wire import Payload
from inferfleet.agent.storage.store import receive_files
from inferfleet.probe.files import draft_of, link_name
from inferfleet.probe.layout import MARKER, Layout


def put_release(
    layout: Layout, name: str, release: str, entries: list[dict[str, Any]], payload: Payload
) -> None:
    service = layout.service(name)
    # The files that the service runs from stay as they are until the switch.
    is_current = link_name(service.current) == release
    folder = service.staged(release) if is_current else service.release(release)
    draft = draft_of(folder)
    delete(draft)
    make_folder(draft)
    try:
        write_json(draft / MARKER, {entry["name"]: entry["sha256"] for entry in entries})
        receive_files(draft, entries, payload)
    except BaseException:
        delete(draft)
        raise
    if (draft / "files").is_dir():
        hide_from_others(layout, draft / "files")
    delete(folder)
    commit(draft, folder)
