"""Starts a service under whichever supervisor the host has."""

from __future__ import annotations

from types import ModuleType

from inferfleet.agent import supervisord, systemd
from inferfleet.agent.account import join_device_groups
from inferfleet.agent.work import prepare_folders
from inferfleet.probe.layout import Layout, ServiceFolder


def supervisor(layout: Layout) -> ModuleType:
    return systemd if layout.supervisor == "systemd" else supervisord


def start(service: ServiceFolder) -> None:
    prepare_folders(service)
    if service.manifest().get("cards"):
        join_device_groups(service.layout)
    supervisor(service.layout).start(service)
