"""Writes a bundle: every file that the lock names, and a copy of the lock."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import click

from inferfleet.agent.host.files import BLOCK, fill
from inferfleet.artifacts.local import digest_of
from inferfleet.cli.lock.pins import write_lock
from inferfleet.cli.options import warn
from inferfleet.errors import Failure
from inferfleet.fleet import FleetFile
from inferfleet.fleet.lock import Blob, Lock, load_lock, lock_notes
from inferfleet.plan.software.companions import delivered
from inferfleet.plan.validate.checks import check_fleet
from inferfleet.steps.console import Report, progress
from inferfleet.steps.resolve.lockfile import fresh_lock
from inferfleet.steps.resolve.sources import Paths, image_files, model_files, package_files

Locate = Callable[[Sequence[Blob]], Paths]


def write_bundle(file: FleetFile, folder: Path) -> None:
    """A second run adds only what is missing or damaged, and drops what the lock has dropped."""
    check_fleet(file)
    for note in lock_notes(file):
        warn(note)
    lock = (load_lock(file) and fresh_lock(file)) or write_lock(file)
    store = folder / "files"
    wanted = {store / blob.shelf: blob for blobs, _ in _parts(file, lock) for blob in blobs}
    try:
        names = {path.name for path in folder.glob("[!.]*")} - {"lost+found"}
        if names and names != {"files", "fleet.lock"}:
            raise Failure(f"{folder} holds other files. Name a new or an empty folder.")
        store.mkdir(parents=True, exist_ok=True)
        (folder / "fleet.lock").write_text(lock.text(), encoding="utf-8")
        _clear(store, wanted)
        _require_room(folder, sum(blob.size for path, blob in wanted.items() if not path.exists()))
        for blobs, locate in _parts(file, lock):
            due = [blob for blob in blobs if not (store / blob.shelf).exists()]
            paths = locate(due)
            for blob in due:
                _copy(paths[blob.name], store / blob.shelf, blob)
    except OSError as error:
        raise Failure(f"cannot write {error.filename or folder}: {error.strerror}.") from None
    size = sum(blob.size for blob in wanted.values())
    click.echo(f"{folder} holds {len(wanted):,} files, {size / 1e6:,.0f} MB.")
    if folder.absolute() != file.bundle:
        click.echo(f"Put it at {file.bundle}, or name it in the fleet file with bundle: PATH.")


def _parts(file: FleetFile, lock: Lock) -> Iterator[tuple[Sequence[Blob], Locate]]:
    for name, service in file.fleet.services.items():
        if not (pins := lock.services.get(name)):
            continue
        for pin in pins.runtimes:
            yield [*pin.conda, *pin.all_wheels], partial(package_files, file, service)
            if pin.image:
                yield [pin.image.config, *pin.image.layers], partial(image_files, file)
        if pins.model:
            yield pins.model.files, partial(model_files, file, service, pins.model.commit)
        for text, companion in delivered(service).items():
            if model := pins.companions.get(text):
                yield model.files, partial(model_files, file, companion.service, model.commit)


def _clear(store: Path, wanted: dict[Path, Blob]) -> None:
    with progress("verifying (MB)") as report:
        for path in list(store.glob(f"{'[0-9a-f]' * 64}/*")):
            if path not in wanted or digest_of(path, partial(_show, report)) != wanted[path].sha256:
                path.unlink()
            with suppress(OSError):
                path.parent.rmdir()


def _require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        room = f"{size / 1e6:,.0f} MB more, and {folder} has {free / 1e6:,.0f} MB free"
        raise Failure(f"the bundle needs {room}. Make room, or pass --out.")


def _copy(source: Path, target: Path, blob: Blob) -> None:
    unfinished = target.with_name(".part")
    with source.open("rb") as file, progress(f"{target.name} (MB)") as report:

        def blocks() -> Iterator[bytes]:
            while block := file.read(BLOCK):
                _show(report, "copying", file.tell(), blob.size)
                yield block

        try:
            fill(unfinished, blob.model_dump(), 0, blocks())
        except Failure as failure:
            raise Failure(f"{failure} It came from {source}. Replace or delete that.") from None
    unfinished.rename(target)


def _show(report: Report, text: str, done: int, total: int) -> None:
    report(text, done // 10**6, total // 10**6)
