"""Verifies one replica that has started again, in a process that ends with the load client."""

from __future__ import annotations

import asyncio
import json
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from inferfleet.agent.process.watchdog import command
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service.supervisors import mask_secrets
from inferfleet.probe.service.watchdog import passed_proof

WATCH_SECONDS = 0.5


class CalledOff(Exception):
    pass


def verification_fault(
    service: ServiceFolder, replica: int, goes_on: Callable[[], bool]
) -> str | None:
    """Why the replica has not passed, or None if it has. Raises CalledOff unless it `goes_on`."""
    argv = command(service.layout, "verify", service.name, str(replica))
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        while goes_on():
            with suppress(subprocess.TimeoutExpired):
                output, _ = child.communicate(timeout=WATCH_SECONDS)
                if output and goes_on():
                    return cast("str | None", json.loads(output))
                # It was stopped, which says nothing about the replica.
                break
        child.kill()
    raise CalledOff


def verify(layout: Layout, name: str, replica: str) -> None:
    """The child's side: the checks and the warm-up that a restart by inferfleet gets."""
    # Imported here so that the watchdog itself stays small.
    from inferfleet.probe.jobs import tasks
    from inferfleet.probe.jobs.target import Target
    from inferfleet.probe.loadgen.runner import allow_many_streams

    service, fault = layout.service(name), None
    proof = passed_proof(service)
    target = Target(service, [], proof.get("ready_timeout", 3600), _ignore, only=int(replica))
    allow_many_streams()
    try:
        asyncio.run(tasks.verify(target, proof))
    except Failure as failure:
        fault = mask_secrets(service, str(failure))
    print(json.dumps(fault), flush=True)


def _ignore(*progress: object) -> None:
    pass
