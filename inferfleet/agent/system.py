"""Small changes to a host, each made whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.probe.errors import Failure


def run(*argv: str, check: bool = True, **options: Any) -> str:
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, check=False, **options
    )
    if done.returncode and check:
        output = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise Failure(f"{Path(argv[0]).name} failed: {output}")
    return str(done.stdout.decode(errors="replace"))


def write_file(path: Path, content: bytes, mode: int = 0o644, owner: str | None = None) -> None:
    draft = path.with_name(f".{path.name}.new")
    path.parent.mkdir(parents=True, exist_ok=True)
    delete(draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if owner:
        shutil.chown(draft, owner)
    draft.replace(path)


def write_json(path: Path, data: Any) -> None:
    write_file(path, json.dumps(data, indent=2).encode() + b"\n")


def point(link: Path, target: Path) -> None:
    draft = link.with_name(f".{link.name}.new")
    delete(draft)
    draft.symlink_to(target.relative_to(link.parent))
    draft.replace(link)


def delete(path: Path) -> None:
    """Delete a file or a folder. A link is deleted, never followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def kill(pids: Iterable[int], how: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)
