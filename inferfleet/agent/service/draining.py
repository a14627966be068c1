"""Lets the requests at a service's replicas end, before they are stopped."""

from __future__ import annotations

import sys
import time

from inferfleet.agent.background import jobs
from inferfleet.agent.rpc import wire
from inferfleet.probe.host.traffic import requests_of_others
from inferfleet.probe.layout import Layout

# A reply that has been silent for this long is taken to have ended.
QUIET_MS = 2000
POLL_SECONDS = 0.1


def await_requests(layout: Layout, name: str, ports: list[int], timeout: float) -> int:
    """Wait for those that are under way now, and return how many still are.

    Only a gateway can keep new ones away, so waiting for those too might never end.
    """
    # The requests of an interrupted run's probe are nobody's to wait for.
    jobs.cancel(layout.service(name))
    deadline = time.monotonic() + timeout
    # To the kernel a TLS handshake is a reply, so a request that waits could look answered.
    quiet_ms = sys.maxsize if layout.service(name).manifest().get("tls") else QUIET_MS
    left = requests_of_others(ports, quiet_ms) or set()
    while left and time.monotonic() < deadline and not wire.hung_up.wait(POLL_SECONDS):
        wire.report(f"requests left: {len(left)}")
        left &= requests_of_others(ports, quiet_ms) or set()
    return len(left)
