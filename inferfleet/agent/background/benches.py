"""Clears the way for a `bench`, and takes its prompts or the files of the user's command."""

from __future__ import annotations

import shutil
from typing import Any

from inferfleet.agent.background import jobs
from inferfleet.agent.host.account import give_to_engine, make_private_folder
from inferfleet.agent.host.files import fill
from inferfleet.agent.host.system import delete, write_file
from inferfleet.agent.rpc.wire import Payload
from inferfleet.agent.storage.store import check_name
from inferfleet.probe.layout import Layout
from inferfleet.probe.service.evidence import BENCH_PROMPTS, harness_folder, harness_log


def begin_bench(layout: Layout, name: str, payload: Payload) -> None:
    """The payload is the user's prompts, or empty."""
    service = layout.service(name)
    jobs.cancel(service)
    delete(service.bench)
    service.bench.mkdir(mode=0o711)
    if prompts := b"".join(payload.blocks(payload.remaining)):
        write_file(service.bench / BENCH_PROMPTS, prompts, mode=0o600)


def put_harness(layout: Layout, name: str, entries: list[dict[str, Any]], payload: Payload) -> None:
    """Each replica's command gets a folder of its own, with a copy of the files."""
    service = layout.service(name)
    received = service.bench / "files"
    delete(received)
    received.mkdir(mode=0o700)
    for entry in entries:
        check_name(entry["name"])
        fill(received / entry["name"], entry, 0, payload.blocks(entry["size"]))
    for replica in service.replicas():
        folder = harness_folder(service, replica)
        delete(folder)
        shutil.copytree(received, folder)
        for path in folder.rglob("*"):
            path.chmod(path.stat().st_mode | 0o200)
            give_to_engine(layout, path)
        make_private_folder(layout, folder)
        harness_log(service, replica).touch(mode=0o600)
    delete(received)
