"""Keeps needrestart from our units. From 24.04, Ubuntu has it restart services unasked."""

from __future__ import annotations

from contextlib import suppress

from inferfleet.agent.host.system import delete, write_file
from inferfleet.probe.devices.drop_ins import NEEDRESTART_FILE, NEEDRESTART_RULE
from inferfleet.probe.layout import Layout


def ward_off_needrestart(layout: Layout) -> None:
    write_file(NEEDRESTART_FILE, NEEDRESTART_RULE.encode())


def remove_rule(layout: Layout) -> None:
    if layout.supervisor != "systemd":
        return
    delete(NEEDRESTART_FILE)
    # Where needrestart is installed, it has files in both.
    with suppress(OSError):
        NEEDRESTART_FILE.parent.rmdir()
        NEEDRESTART_FILE.parent.parent.rmdir()
