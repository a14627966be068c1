"""What apt or dnf has installed, and holds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inferfleet.probe.commands import ask
from inferfleet.probe.files import read_text

VERSION_LOCKS = Path("/etc/dnf/plugins/versionlock.list")

_MANAGERS = {"debian": "apt", "ubuntu": "apt", "rhel": "dnf", "fedora": "dnf", "centos": "dnf"}


def package_manager(families: Sequence[str]) -> str | None:
    return next((_MANAGERS[name] for name in families if name in _MANAGERS), None)


def installed_packages(manager: str | None, patterns: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The version of each package that matches, and whether it is held and wholly installed."""
    if manager == "apt":
        form = "--showformat=${db:Status-Abbrev}|${Package}|${Version}\n"
        output = ask(["dpkg-query", "--show", form, *patterns])["output"]
        rows = re.findall(r"^(\w)([^nc]).\|(\S+)\|(\S+)$", output, re.MULTILINE)
        return {
            name: {"version": version, "held": wish == "h", "whole": state in "itW"}
            for wish, state, name, version in rows
        }
    if manager == "dnf":
        output = ask(["rpm", "-qa", "--queryformat=|%{NAME}|%{EVR}\n", *patterns])["output"]
        locks = set(re.findall(r"^(\S+)-(\d+:\S+)\.\*$", read_text(VERSION_LOCKS), re.MULTILINE))
        return {
            name: {"version": evr, "held": (name, evr if ":" in evr else f"0:{evr}") in locks}
            for name, evr in re.findall(r"^\|(\S+)\|(\S+)$", output, re.MULTILINE)
        }
    return {}
