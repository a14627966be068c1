"""Clears the way for a `bench`, and takes its prompts or the files of the user's command."""

from __future__ import annotations

from typing import Any

from inferfleet.agent.background import jobs
from inferfleet.agent.host.account import copy_for_engine
from inferfleet.agent.host.system import delete, write_file
from inferfleet.agent.rpc.wire import Payload
from inferfleet.agent.storage.store import receive_files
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
    receive_files(received, entries, payload)
    for replica in service.replicas():
        delete(harness_folder(service, replica))
        copy_for_engine(layout, received, harness_folder(service, replica))
        harness_log(service, replica).touch(mode=0o600)
    delete(received)
