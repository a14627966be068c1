"""Starts and stops a service's replicas as systemd units."""

from __future__ import annotations

from contextlib import suppress

from inferfleet.agent.account import make_private_folder
from inferfleet.agent.system import run, write_file
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import UNIT_FOLDER, ServiceFolder, read_text


def start(service: ServiceFolder) -> None:
    make_private_folder(service.layout, service.layout.home)
    unit = read_text(service.current / "unit.service")
    if read_text(service.unit_file) != unit:
        # A copy, not a link: systemd reads its units before every disk is mounted.
        write_file(service.unit_file, unit.encode())
        run("systemctl", "daemon-reload")
    units = {service.unit(replica) for replica in service.replicas()}
    # A batch must not start at boot, when the service that it paused takes the cards back.
    _enable_only(service, set() if service.manifest().get("batch") else units)
    # The readiness wait reports a failed start, and with the log.
    with suppress(Failure):
        run("systemctl", "start", *units)


def stop(service: ServiceFolder) -> None:
    # A pattern matches only the units that systemd has loaded, and may match none.
    run("systemctl", "stop", service.unit("*"))
    run("systemctl", "reset-failed", service.unit("*"))


def disable(service: ServiceFolder) -> None:
    _enable_only(service, set())


def uninstall(service: ServiceFolder) -> None:
    service.unit_file.unlink(missing_ok=True)
    run("systemctl", "daemon-reload")


def _enable_only(service: ServiceFolder, units: set[str]) -> None:
    """Each call to systemctl reloads systemd, which an ordinary switch should not wait for."""
    links = (UNIT_FOLDER / "multi-user.target.wants").glob(service.unit("*"))
    enabled = {link.name for link in links}
    if enabled - units:
        run("systemctl", "disable", *(enabled - units))
    if units - enabled:
        run("systemctl", "enable", *(units - enabled))
