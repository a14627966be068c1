"""Saves what could explain a hang or a crash, before a restart takes it away."""

from __future__ import annotations

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from inferfleet.agent.host.system import delete
from inferfleet.probe.commands import ask, full_path
from inferfleet.probe.devices.cards import CardMeter
from inferfleet.probe.devices.usage import engine_processes
from inferfleet.probe.files import finished_items, read_text
from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.service.engine_logs import own_logs
from inferfleet.probe.service.supervisors import engine_log, mask_secrets
from inferfleet.probe.service.watchdog import read_settings

KEPT = 5
# For each program that is asked. The replica is out of service meanwhile.
PATIENCE = 3


def save_incident(service: ServiceFolder, replica: int, pid: int, cards: str) -> Path | None:
    """`pid` is 0 for an engine that has ended. None if the disk has no room."""
    folder = service.incidents / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{replica}"
    meter = read_settings(service).get("meter")
    with ThreadPoolExecutor() as pool:
        readings = pool.submit(ask, CardMeter(**meter).queries[-1], PATIENCE) if meter else None
        stacks = pool.map(_stacks, engine_processes(service, replica, pid) if pid else ())
        texts = {f"logs-{name}": text for name, text in own_logs(service, replica).items()}
        texts["engine.log"] = engine_log(service, replica)
        texts["stacks.txt"] = "".join(stacks)
        texts["cards.txt"] = cards + (readings.result()["output"] if readings else "")
    with suppress(OSError):
        for old in finished_items(service.incidents)[: 1 - KEPT]:
            delete(service.incidents / old)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in filter(texts.get, texts):
            (folder / name).write_text(mask_secrets(service, texts[name]), errors="replace")
        return folder
    return None


def _stacks(pid: int) -> str:
    """Where each thread waits in the kernel and, if the host has py-spy, in Python."""
    lines = [f"process {pid}: {_read(Path(f'/proc/{pid}/comm'))}"]
    with suppress(OSError):
        for task in sorted(Path(f"/proc/{pid}/task").iterdir()):
            state = _read(task / "stat").rpartition(")")[2].split()[:1]
            lines.append(f"  thread {task.name}, state {''.join(state)}: {_read(task / 'wchan')}")
            lines += (f"    {frame}" for frame in _read(task / "stack").splitlines())
    if shutil.which("py-spy", path=full_path()):
        lines.append(ask(["py-spy", "dump", "--nonblocking", f"--pid={pid}"], PATIENCE)["output"])
    return "\n".join([*lines, "\n"])


def _read(path: Path) -> str:
    with suppress(OSError):
        return read_text(path).strip()
    return ""
