"""Runs the keepalived that moves a gateway's address, beside any that the site has."""

from __future__ import annotations

from collections.abc import Mapping

from inferfleet.agent.host import system
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import GatewayFolder
from inferfleet.probe.service.gateways import keepalived_runs
from inferfleet.probe.service.supervisors import journal, unit_state

# It exits within this time if it cannot work.
START_SECONDS = 0.5


def set_address(gateway: GatewayFolder, files: Mapping[str, str]) -> None:
    """Without its `files`, it is taken away. A reload leaves the address where it is."""
    if str(gateway.keepalived_file) not in files:
        stop(gateway)
        for path in gateway.address_files:
            system.delete(path)
        return
    changed = [path for path in gateway.address_files if read_text(path) != files[str(path)]]
    for path in changed:
        mode = 0o700 if path == gateway.check_file else 0o644
        system.write_file(path, files[str(path)].encode(), mode)
    if not changed and keepalived_runs(gateway):
        return
    system.run("systemctl", "daemon-reload")
    system.run("systemctl", "enable", gateway.address_unit)
    system.flush(gateway.unit_file.with_name("multi-user.target.wants"))
    order = "reload" if unit_state(gateway.address_unit).running else "restart"
    system.run("systemctl", order, gateway.address_unit, check=False)
    if system.wait_for(lambda: not keepalived_runs(gateway), START_SECONDS):
        said = journal(gateway.address_unit, "--lines=6").splitlines()
        raise Failure("\n  | ".join(["keepalived does not start.", *said]))


def stop(gateway: GatewayFolder) -> None:
    """It gives the address to another host as it goes."""
    if gateway.address_unit_file.exists():
        system.run("systemctl", "disable", "--now", gateway.address_unit)
        system.run("systemctl", "reset-failed", gateway.address_unit, check=False)
