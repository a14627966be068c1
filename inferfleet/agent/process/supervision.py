"""Starts a service under whichever supervisor the host has."""

from __future__ import annotations

from contextlib import suppress
from types import ModuleType

from inferfleet.agent.host.account import join_device_groups
from inferfleet.agent.host.system import write_json
from inferfleet.agent.process import supervisord, systemd
from inferfleet.agent.process.workdir import prepare_folders
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service.damage import file_digest


def supervisor(layout: Layout) -> ModuleType:
    return systemd if layout.supervisor == "systemd" else supervisord


def start(service: ServiceFolder) -> None:
    prepare_folders(service)
    if service.manifest().get("cards"):
        join_device_groups(service.layout)
    supervisor(service.layout).start(service)
    # A full disk must not fail a start that has worked.
    with suppress(OSError):
        _record_scripts(service)


def _record_scripts(service: ServiceFolder) -> None:
    """Those that a start writes. The supervisor runs them again after a crash."""
    paths = [service.supervisord(replica) / "start.sh" for replica in service.replicas()]
    if service.secrets():
        paths.append(service.path / "masking.py")
    digests = {
        str(one.relative_to(service.path)): file_digest(one) for one in paths if one.exists()
    }
    if digests != (state := service.state()).get("scripts", {}):
        write_json(service.state_file, {**state, "scripts": digests})
