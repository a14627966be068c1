"""Asks other programs about the host, and does not wait for ever."""

from __future__ import annotations

import os
import pwd
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from inferfleet.probe.layout import ACCOUNT, Layout

PATIENCE = 30
MAX_OUTPUT = 64 * 1024
# systemd's own, which a login without a shell may not match.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def full_path() -> str:
    return f"{os.environ.get('PATH')}:{SYSTEM_PATH}"


def ask(
    argv: Sequence[str], patience: float = PATIENCE, text: str = "", **options: Any
) -> dict[str, Any]:
    """The exit status, which is None if there was none, and the output. `text` is its input."""
    options.setdefault("env", {**os.environ, "PATH": full_path()})
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        process = subprocess.Popen(argv, **streams, **options)  # type: ignore[call-overload]
    except OSError as error:
        return {"status": None, "output": f"{argv[0]}: {error.strerror}"}
    try:
        stdout, stderr = process.communicate(text.encode(), timeout=patience)
    except subprocess.TimeoutExpired:
        # Not waited for: a tool that hangs on a sick card may outlive SIGKILL.
        process.kill()
        return {"status": None, "output": f"{argv[0]} did not answer in {patience} s"}
    output = stdout + stderr if process.returncode or not stdout else stdout
    kept = output[-MAX_OUTPUT:] if process.returncode else output[:MAX_OUTPUT]
    return {"status": process.returncode, "output": kept.decode(errors="replace")}


def ask_as_engine(
    layout: Layout, argv: Sequence[str], runtime: str | None, env: dict[str, str], **options: Any
) -> dict[str, Any]:
    return ask(argv, **options, **as_engine(layout, runtime, env))


def as_engine(layout: Layout, runtime: str | None, env: dict[str, str]) -> dict[str, Any]:
    """Popen's options. With the engine's rights, as a runtime that others can write is no root."""
    under_systemd = layout.supervisor == "systemd"
    path = env.get("PATH") or (SYSTEM_PATH if under_systemd else os.environ.get("PATH", ""))
    inherited = {} if under_systemd else {"HOME": os.path.expanduser("~")}
    env = {**inherited, **env, "PATH": f"{runtime}/bin:{path}" if runtime else path}
    return {"env": env, **(_engine_account() if under_systemd else {})}


def processes() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def session_members(leader: int) -> list[int]:
    """A job, and whatever it has started that has not made itself a daemon."""
    members = []
    for pid in processes():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def stat_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat after the name, so from the state on. Empty once it has gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
        return stat.read(4096).rpartition(b")")[2].split()
    return []


def cpu_seconds(pids: Sequence[int]) -> float | None:
    """Their sum. None if one of them is stopped, as the others may spin while they wait for it."""
    ticks = 0
    for fields in filter(None, map(stat_fields, pids)):
        if fields[0] in (b"T", b"t"):
            return None
        ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def _engine_account() -> dict[str, Any]:
    try:
        entry = pwd.getpwnam(ACCOUNT)
    except KeyError:
        entry = pwd.getpwnam("nobody")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": groups}
