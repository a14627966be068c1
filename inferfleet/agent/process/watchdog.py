"""Installs, starts and stops a host's watchdog. It is no part of a release."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from inferfleet.agent.host.system import delete, flush, kill, run, wait_for, write_file, write_json
from inferfleet.agent.process import boot, supervisord
from inferfleet.agent.rpc import code
from inferfleet.probe.commands import session_members
from inferfleet.probe.files import exports, read_json, read_text
from inferfleet.probe.layout import UNIT_FOLDER, Layout, ServiceFolder
from inferfleet.probe.records import Verdict, WatchdogSettings
from inferfleet.probe.service import watchdog
from inferfleet.probe.service.history import drained
from inferfleet.probe.service.supervisors import process_state

_UNIT = """\
# Written by inferfleet.
[Unit]
Description=inferfleet: the watchdog
After=network.target
RequiresMountsFor={root}
StartLimitIntervalSec=0

[Service]
Type=exec
ExecStart={command}
SyslogIdentifier=inferfleet-watchdog
Restart=always
RestartSec=1
# Or SIGTERM could reach the systemctl that it asks whether the host is shutting down.
KillMode=mixed

[Install]
WantedBy=multi-user.target
"""
# $0 is the zipapp. The loop ends with it.
_AGAIN_AND_AGAIN = 'while [ -e "$0" ]; do "$@"; sleep 1; done'


def set_watchdog(layout: Layout, name: str, settings: WatchdogSettings, version: str) -> bool:
    """`version` names the agent's code. Returns whether the service will start at boot."""
    service = layout.service(name)
    write_json(service.watchdog_file, settings)
    if not settings["timeout"]:
        # They would be stale by the time that it is turned on again.
        delete(service.verdicts)
    if layout.supervisor != "systemd" and process_state(service, 0).enabled:
        supervisord.enable(service)
    if watchdog.describe_watchdog(layout)["version"] != version:
        _stop(layout)
        content = code.content()
        write_file(watchdog.zipapp_of(layout), content)
        digest = hashlib.sha256(content).hexdigest()
        write_json(watchdog.record_of(layout), {"version": version, "sha256": digest})
    return start_watchdog(layout)


def start_watchdog(layout: Layout) -> bool:
    """If it is installed, and a service needs it. Returns whether services start at boot."""
    if not read_json(watchdog.record_of(layout)):
        return False
    if not any(watchdog.read_settings(service).get("port") for service in layout.services()):
        _stop(layout)
    elif not watchdog.watchdog_runs(layout):
        (_start_unit if layout.supervisor == "systemd" else _start_loop)(layout)
    return layout.supervisor == "systemd" or _arrange_boot(layout)


def retire_watchdog(layout: Layout) -> None:
    """Once every service is stopped. On a drained host it stays, to tell Prometheus why."""
    replicas = ((one, replica) for one in layout.services() for replica in one.replicas())
    is_needed = any(one.enabled_file.exists() for one in layout.services()) or drained(layout)
    if not (is_needed or any(process_state(*replica).enabled for replica in replicas)):
        _stop(layout)
        _cancel_boot(layout)


def remove_watchdog(layout: Layout) -> None:
    _stop(layout)
    _cancel_boot(layout)
    delete(layout.watchdog)


def mark_verified(service: ServiceFolder) -> None:
    """Tell the watchdog that the processes which run now have passed."""
    for replica in service.replicas() if watchdog.read_settings(service).get("timeout") else ():
        process = watchdog.process_name(process_state(service, replica).pid)
        passed = Verdict(process=process, verdict=watchdog.OK, detail=None)
        save_verdict(service, replica, {**watchdog.read_verdict(service, replica), **passed})


def save_verdict(service: ServiceFolder, replica: int, verdict: Verdict) -> None:
    stamped = {**verdict, "format": watchdog.WATCHDOG_FORMAT, "since": time.time()}
    write_json(watchdog.verdict_file(service, replica), stamped)


def command(layout: Layout, *arguments: str) -> list[str]:
    return [sys.executable, "-I", "-S", str(watchdog.zipapp_of(layout)), *arguments]


def _start_unit(layout: Layout) -> None:
    unit = _UNIT.format(root=layout.root, command=shlex.join(command(layout, "watch")))
    write_file(UNIT_FOLDER / watchdog.UNIT, unit.encode())
    run("systemctl", "enable", "--now", watchdog.UNIT)
    flush(UNIT_FOLDER / "multi-user.target.wants")


def _start_loop(layout: Layout) -> None:
    argv = [
        "sh",
        "-c",
        _AGAIN_AND_AGAIN,
        str(watchdog.zipapp_of(layout)),
        *command(layout, "watch"),
    ]
    with (layout.watchdog / "watchdog.log").open("w") as log:
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.Popen(argv, env=_environment(layout), start_new_session=True, **options)  # type: ignore[call-overload]


def _stop(layout: Layout) -> None:
    if layout.supervisor != "systemd":
        kill(
            [
                member
                for pid in watchdog.watchdog_processes(layout)
                for member in session_members(pid)
            ]
        )
        wait_for(lambda: not watchdog.watchdog_processes(layout), 5)
    elif (unit := UNIT_FOLDER / watchdog.UNIT).exists():
        run("systemctl", "disable", "--now", watchdog.UNIT)
        delete(unit)
        run("systemctl", "daemon-reload")


def _environment(layout: Layout) -> dict[str, str]:
    """What an engine inherits from a login, and what leads to this root folder."""
    ours = {"XDG_DATA_HOME": str(layout.root.parent), "INFERFLEET_SUPERVISOR": layout.supervisor}
    return supervisord.inherited_variables() | ours


def _boot_script(layout: Layout) -> Path:
    return layout.watchdog / "boot.sh"


def _arrange_boot(layout: Layout) -> bool:
    script, log = _boot_script(layout), shlex.quote(str(layout.watchdog / "boot.log"))
    text = (
        f"{exports(_environment(layout))}exec {shlex.join(command(layout, 'boot'))} >{log} 2>&1\n"
    )
    if read_text(script) != text:
        write_file(script, os.fsencode(text))
    return boot.run_at_boot(script)


def _cancel_boot(layout: Layout) -> None:
    if (script := _boot_script(layout)).exists():
        boot.not_at_boot(script)
        delete(script)
