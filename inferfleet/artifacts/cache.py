"""The controller's cache. Everything in it can be made again, so it is safe to delete."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from inferfleet.errors import Failure


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inferfleet").absolute()


def cached(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    """The folder `name`, built now unless an earlier run, or one alongside, has finished it."""
    folder = cache_folder() / kind / name
    unfinished = folder.with_name(f".{name}.part")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_name(f".{name}.lock").open("w")
    except OSError as error:
        message = f"cannot write to {folder.parent}: {error.strerror}. Set XDG_CACHE_HOME."
        raise Failure(message) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            try:
                build(unfinished)
                unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return folder
