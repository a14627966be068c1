"""Asks systemd or supervisord how a replica is doing, and for its log."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inferfleet.probe.commands import processes, stat_fields
from inferfleet.probe.files import read_text
from inferfleet.probe.layout import OPEN, UNIT_FOLDER, Layout, ServiceFolder
from inferfleet.probe.masking import mask

MAX_LOG_BYTES = 4 * 1024 * 1024
MAX_LOG_LINES = 20_000
# Set for a replica's supervisord, and so inherited by all that it starts.
REPLICA_VARIABLE = "INFERFLEET_REPLICA"


@dataclass(frozen=True)
class ProcessState:
    # Whether the supervisor means to keep the engine running, after a reboot too where it can.
    enabled: bool = False
    running: bool = False
    pid: int = 0
    restarts: int = 0
    last_exit: str | None = None


def process_state(service: ServiceFolder, replica: int) -> ProcessState:
    if service.layout.supervisor == "systemd":
        return unit_state(service.unit(replica))
    return _supervisord_state(service.supervisord(replica))


def supervised(layout: Layout) -> dict[str, int]:
    """How many replicas the supervisor keeps of each service, whatever the root folder says."""
    if layout.supervisor == "systemd":
        links = (UNIT_FOLDER / "multi-user.target.wants").glob(layout.service("*").unit("*"))
        found = [link.stem.removeprefix("inferfleet-").rpartition("@")[::2] for link in links]
    else:
        folders = filter(None, set(map(replica_folder, processes())))
        ours = (one for one in folders if one.parent.parent.parent == layout.root / "services")
        found = [(folder.parent.parent.name, folder.name) for folder in ours]
    numbered = sorted((name, int(replica)) for name, replica in found if replica.isdigit())
    return {name: replica + 1 for name, replica in numbered}


def engine_log(service: ServiceFolder, replica: int) -> str:
    """The end of what the engine has printed since it was deployed, with secrets masked."""
    if service.layout.supervisor == "systemd":
        _output("journalctl", "--sync")
        text, _ = journal_since_start(service, replica, MAX_LOG_LINES)
    else:
        text = tail(service.supervisord(replica) / "engine.log")
    return mask_secrets(service, text)[-MAX_LOG_BYTES:]


def mask_secrets(service: ServiceFolder, text: str) -> str:
    return mask(text, [*service.secrets().values(), *service.saved_secrets(OPEN).values()])


def _output(*argv: str) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return done.stdout.decode(errors="replace")


def unit_state(unit: str) -> ProcessState:
    names = "UnitFileState,SubState,MainPID,NRestarts,ExecMainCode,ExecMainStatus"
    lines = _output("systemctl", "show", f"--property={names}", unit).splitlines()
    shown = dict(line.split("=", 1) for line in lines)
    code, status = int(shown.get("ExecMainCode", 0)), int(shown.get("ExecMainStatus", 0))
    how = f"exit status {status}" if code == os.CLD_EXITED else f"terminated by {_signal(status)}"
    return ProcessState(
        enabled=shown.get("UnitFileState") == "enabled",
        # It reloads whenever the host's firewall does, and runs all the while.
        running=shown.get("SubState") in ("running", "reload"),
        pid=int(shown.get("MainPID", 0)),
        restarts=int(shown.get("NRestarts", 0)),
        last_exit=how if code else None,
    )


def _signal(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def journal(unit: str, *options: str) -> str:
    return _output("journalctl", "--quiet", "--all", "--output=cat", f"--unit={unit}", *options)


def journal_since_start(service: ServiceFolder, replica: int, lines: int) -> tuple[str, str | None]:
    """The last of them, and the cursor of the last.

    With --since as well, the journalctl of Ubuntu 22.04 and RHEL 8 would give the first lines.
    """
    options = (f"--lines={lines}", "--output=json", "--output-fields=MESSAGE")
    rows = journal(service.unit(replica), *options).split("\n")
    entries = [json.loads(row) for row in rows if row.startswith("{")]
    start = round(service.state().get("started", 0) * 1e6)
    said = (
        one.get("MESSAGE") or "" for one in entries if int(one["__REALTIME_TIMESTAMP"]) >= start
    )
    # A line with colours, or that is not UTF-8, comes as a list of its bytes.
    texts = (one if isinstance(one, str) else bytes(one).decode(errors="replace") for one in said)
    return "".join(f"{text}\n" for text in texts), entries[-1]["__CURSOR"] if entries else None


def uptime(pid: int) -> float | None:
    """In seconds. By the boot clock, since a container's /proc/uptime may count from its start."""
    fields = stat_fields(pid)
    if not fields:
        return None
    return time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _supervisord_state(folder: Path) -> ProcessState:
    """Read from its log: a control socket's path would be too long for a deep home folder."""
    events = re.findall(
        r"spawned: 'engine' with pid (\d+)|(?:exited|stopped): engine \((.+?)(?:; |\)\n)",
        read_text(folder / "supervisord.log"),
    )
    pids = [int(pid) for pid, _ in events if pid]
    exits = [how for _, how in events if how]
    daemon, logged = supervisord_pid(folder), int(events[-1][0] or 0) if events else 0
    if not daemon:
        # One that was killed leaves its engine behind, still holding the port.
        left = replica_processes(folder)
        pid = logged if logged in left else next(iter(left), 0)
    elif parent_of(logged) == daemon:
        pid = logged
    else:
        # The log is damaged, or a moment behind.
        pid = next((pid for pid in processes() if parent_of(pid) == daemon), logged)
    return ProcessState(
        enabled=bool(daemon),
        running=bool(daemon and pid),
        pid=pid,
        restarts=max(len(pids) - 1, 0),
        last_exit=exits[-1] if exits else None,
    )


def supervisord_pid(folder: Path) -> int:
    """0 if none runs. The file only spares a search, as it may be damaged."""

    def is_daemon(pid: int) -> bool:
        with suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_bytes()
            return words.endswith(b"/supervisord.conf\0") and os.getsid(pid) == pid
        return False

    with suppress(ValueError):
        pid = int(read_text(folder / "supervisord.pid"))
        if is_replica_process(pid, folder):
            return pid
    return next(filter(is_daemon, replica_processes(folder)), 0)


def parent_of(pid: int) -> int | None:
    return int(fields[1]) if (fields := stat_fields(pid)) else None


def replica_processes(folder: Path) -> list[int]:
    """A replica's supervisord, and all that has inherited its variable."""
    return [pid for pid in processes() if is_replica_process(pid, folder)]


def is_alive(pid: int) -> bool:
    """A process loses its working folder as it dies, before its parent hears of it."""
    try:
        os.readlink(f"/proc/{pid}/cwd")
    except OSError as error:
        hidden = isinstance(error, PermissionError)
        return hidden and "zombie" not in read_text(Path(f"/proc/{pid}/status"))
    return True


def is_replica_process(pid: int, folder: Path) -> bool:
    """A pid on file may since have gone to another program, so look at the process itself."""
    return replica_folder(pid) == folder


def replica_folder(pid: int) -> Path | None:
    """That of the supervisord which the process is, or has come from."""
    with suppress(OSError):
        environment = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        if value := environment.partition(b"\0%s=" % REPLICA_VARIABLE.encode())[2]:
            return Path(os.fsdecode(value.partition(b"\0")[0]))
    return None


def tail(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2 * MAX_LOG_BYTES))
        return file.read().decode(errors="replace")
    return ""
