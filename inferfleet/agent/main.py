"""The zipapp's entry point, and the list of all that a controller can ask of a host."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from inferfleet.agent import batches, jobs, lock, services, store, wire
from inferfleet.probe.evidence import evidence
from inferfleet.probe.layout import Layout
from inferfleet.probe.survey import survey

VERBS: list[Callable[..., Any]] = [
    survey,
    evidence,
    lock.lock,
    store.make_room,
    store.put,
    store.put_release,
    services.switch,
    services.install,
    services.close_ports,
    services.set_proof,
    services.stop,
    services.remove,
    services.uninstall,
    jobs.follow,
    jobs.wait_out,
    batches.put_prompts,
    batches.read_outputs,
]


def main() -> None:
    layout = Layout.detect()
    # The engine's account must be able to read what is installed, whatever root's umask is.
    os.umask(0o022)
    os.chdir("/")
    if sys.argv[1:2] == ["job"]:
        jobs.work(layout, sys.argv[2])
    else:
        wire.serve({verb.__name__: partial(verb, layout) for verb in VERBS})
