"""Gets the folders that an engine writes to ready for a start."""

from __future__ import annotations

from pathlib import Path

from inferfleet.agent.host.account import copy_for_engine, make_private_folder
from inferfleet.agent.host.system import delete
from inferfleet.probe.layout import CACHES, ServiceFolder

_COPIES = ".copied-files"


def prepare_folders(service: ServiceFolder) -> None:
    layout, manifest = service.layout, service.manifest()
    for cache in filter(None, {manifest.get("cache"), service.state().get("cache")}):
        make_private_folder(layout, layout.stored(CACHES, cache))
    for work in map(service.work, service.replicas()):
        make_private_folder(layout, work)
        files = service.current / "files"
        _unlink_files(work, files)
        if manifest.get("copies_files") and files.is_dir():
            # Made anew each time, so that nothing the engine derived from older files is left.
            copy_for_engine(layout, files, work / _COPIES)
            files = work / _COPIES
        for file in files.glob("*"):
            delete(work / file.name)
            (work / file.name).symlink_to(file)
        if logs := manifest.get("log_folder"):
            _set_aside(work / logs)


def _unlink_files(work: Path, files: Path) -> None:
    for path in work.iterdir():
        if path.is_symlink() and path.readlink().parent in (files, work / _COPIES):
            path.unlink()
    delete(work / _COPIES)


def _set_aside(logs: Path) -> None:
    """Engines append to their logs, where an old error would pass for the cause of a new one."""
    if logs.exists():
        previous = logs.with_name(f"{logs.name}.previous")
        delete(previous)
        logs.rename(previous)
