"""Small changes to a host, each made whole or not at all, and on the disk before it returns."""

from __future__ import annotations

import errno
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from inferfleet.probe.commands import full_path
from inferfleet.probe.errors import Failure

FEW_FILES = 64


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
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    make_folder(path.parent)
    delete(draft)
    try:
        with naming(path), open(os.open(draft, flags, mode), "wb") as file:
            file.write(content)
            file.flush()
            if owner:
                shutil.chown(draft, owner)
            os.fsync(file.fileno())
    except OSError:
        delete(draft)
        raise
    rename(draft, path)


def write_json(path: Path, data: Any) -> None:
    write_file(path, json.dumps(data, indent=2).encode() + b"\n")


def point(link: Path, target: Path) -> None:
    draft = link.with_name(f".{link.name}.new")
    delete(draft)
    draft.symlink_to(target.relative_to(link.parent))
    rename(draft, link)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """With its parents, unless it is there."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        flush(path.parent)


def rename(source: Path, target: Path) -> None:
    """For what is on the disk already. A folder that has just been filled needs `commit`."""
    source.replace(target)
    for folder in {source.parent, target.parent}:
        flush(folder)


def commit(draft: Path, folder: Path) -> None:
    """Give a folder its name, once all that it holds is on the disk."""
    flush_tree(draft)
    rename(draft, folder)


def delete(path: Path) -> None:
    """Delete a file or a folder. A link is deleted, never followed."""
    if not os.path.lexists(path):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    flush(path.parent)


def flush(path: Path) -> None:
    """Have a file's content, or a folder's list of names, outlast a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            with naming(path):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # It is gone, or is not ours to read, or is of a kind that its file system cannot flush.
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.EINVAL):
            raise


def flush_tree(folder: Path) -> None:
    """A few files one by one, as flushing the whole disk waits for other programs' writes too."""
    paths = [folder, *islice(folder.rglob("*"), FEW_FILES)]
    if len(paths) > FEW_FILES:
        flush_disk(folder)
        return
    for path in paths:
        if not path.is_symlink():
            flush(path)


def flush_disk(path: Path) -> None:
    """The whole file system that holds `path`, and no other: a share that is down would hang."""
    run("sync", "-f", str(path), env={"PATH": full_path()})


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a write does not say which file it was for."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            error.filename = str(path)
        raise


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def kill(pids: Iterable[int], how: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)
