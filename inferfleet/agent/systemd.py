"""Starts and stops a service's replicas as systemd units."""

from __future__ import annotations

from contextlib import suppress

from inferfleet.agent.account import make_private_folder
from inferfleet.agent.system import run, write_file
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import UNIT_FOLDER, ServiceFolder, read_text

_WANTED = UNIT_FOLDER / "multi-user.target.wants"


def start(service: ServiceFolder) -> None:
    make_private_folder(service.layout, service.layout.home)
    unit = read_text(service.current / "unit.service")
    if read_text(service.unit_file) != unit:
        # A copy, not a link: systemd reads its units before every disk is mounted.
        write_file(service.unit_file, unit.encode())
    units = [service.unit(replica) for replica in service.replicas()]
    run("systemctl", "enable", *units)
    # The readiness wait reports a failed start, and with the log.
    with suppress(Failure):
        run("systemctl", "start", *units)


def stop(service: ServiceFolder) -> None:
    for link in _WANTED.glob(service.unit("*")):
        link.unlink()
    # A pattern matches only the units that systemd has loaded, and may match none.
    run("systemctl", "stop", service.unit("*"))
    run("systemctl", "reset-failed", service.unit("*"))


def uninstall(service: ServiceFolder) -> None:
    service.unit_file.unlink(missing_ok=True)
    run("systemctl", "daemon-reload")
