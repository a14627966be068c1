"""The zipapp's entry point, and the list of all that a controller can ask of a host."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from inferfleet.agent import (
    batches,
    benches,
    checkpoints,
    collecting,
    draining,
    gateways,
    history,
    images,
    jobs,
    kernel,
    loans,
    lock,
    packages,
    peers,
    pruning,
    releases,
    runtimes,
    services,
    store,
    takeover,
    wire,
)
from inferfleet.probe.evidence import measurements
from inferfleet.probe.gateways import require_reach, routes, streams
from inferfleet.probe.history import read_history
from inferfleet.probe.layout import Layout
from inferfleet.probe.pulse import list_cards, real_answers, replica_states
from inferfleet.probe.queries import SYSTEM_PATH
from inferfleet.probe.room import shortfalls
from inferfleet.probe.survey import survey, survey_services
from inferfleet.probe.system import boot_id
from inferfleet.probe.tailing import read_logs

VERBS: list[Callable[..., Any]] = [
    *(survey, survey_services),
    *(list_cards, real_answers, replica_states, read_logs, read_history),
    *(measurements, collecting.send_evidence, collecting.keep_failure),
    shortfalls,
    boot_id,
    lock.lock,
    *(packages.fetch_key, packages.add_repository, packages.offered, packages.prefer),
    *(packages.finish_installing, packages.hold),
    *(kernel.unload, kernel.load, kernel.build_modules, kernel.configure),
    *(kernel.reboot, kernel.await_boot),
    *(store.begin, store.download, store.put, store.finish, store.entries_of),
    *(peers.share, peers.pull),
    *(images.pull_image, images.load_image),
    *(runtimes.build_runtime, runtimes.try_runtime),
    releases.put_release,
    pruning.prune,
    history.note,
    *(checkpoints.open_checkpoint, checkpoints.close_checkpoint),
    *(checkpoints.check_return, checkpoints.go_back),
    *(gateways.set_gateway, gateways.stop_gateway, gateways.remove_gateway),
    *(routes, streams, require_reach),
    *(takeover.replace, takeover.restore, takeover.are_listening),
    draining.await_requests,
    *(services.require_staged, services.halt, services.await_ports),
    *(services.install, services.switch, services.start_again),
    *(services.admit_gateway, services.close_ports),
    *(services.set_proof, services.store_proof),
    *(services.stop, services.remove, services.uninstall),
    *(jobs.attend, jobs.follow, jobs.wait_out),
    batches.put_prompts,
    batches.read_outputs,
    *(benches.begin_bench, benches.put_harness),
    *(loans.borrow, loans.pause_for, loans.give_back),
]


def main() -> None:
    layout = Layout.detect()
    # The engine's account must be able to read what is installed, whatever root's umask is.
    os.umask(0o022)
    os.chdir("/")
    if layout.supervisor == "systemd":
        os.environ["PATH"] = f"{os.environ.get('PATH', SYSTEM_PATH)}:{SYSTEM_PATH}"
    if sys.argv[1:2] == ["job"]:
        jobs.work(layout, sys.argv[2])
    elif sys.argv[1:2] == ["keep"]:
        loans.keep(layout, sys.argv[2])
    else:
        wire.serve({verb.__name__: partial(verb, layout) for verb in VERBS})
