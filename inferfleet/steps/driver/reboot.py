"""Reboots a host, and carries on when it is back."""

import time
from contextlib import suppress

import gevent

from inferfleet.agent.host import kernel
from inferfleet.errors import Failure
from inferfleet.probe.host import system
from inferfleet.steps.context.run import HostPlan
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.ssh import reconnect

# A server with terabytes of memory takes a quarter of an hour.
PATIENCE = 1800
PAUSE = 2


def reboot(plan: HostPlan) -> None:
    """Only a new boot id shows that it happened: sshd answers until the last moment."""
    before, deadline = plan.agent.remote(system.boot_id)(), time.monotonic() + PATIENCE
    plan.host.log("rebooting")
    plan.agent.remote(kernel.reboot)()
    with plan.progress("rebooting"), plan.timed("reboot"):
        while time.monotonic() < deadline:
            plan.agent.close()
            gevent.sleep(PAUSE)
            reconnect(plan.host)
            with suppress(ConnectionLost):
                if plan.agent.remote(system.boot_id)() != before:
                    plan.agent.remote(kernel.await_boot)()
                    return
    raise Failure(f"it is not back {PATIENCE // 60} minutes after the reboot. See its console.")
