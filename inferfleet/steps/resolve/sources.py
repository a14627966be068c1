"""Finds pinned files on the controller: where the user keeps them, in the bundle, or upstream."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from inferfleet.artifacts.local import local_wheels, model_folder
from inferfleet.errors import SettingError
from inferfleet.fleet import FleetFile, Service
from inferfleet.fleet.lock import Blob
from inferfleet.plan.software.wheels import is_built
from inferfleet.steps.rpc.worker import work

Paths = dict[str, Path]


def in_bundle(file: FleetFile, blob: Blob) -> Path | None:
    path = file.bundle / "files" / blob.shelf
    return path if path.is_file() else None


def package_files(file: FleetFile, service: Service, blobs: Sequence[Blob]) -> Paths:
    """Wheels, or conda's packages."""
    own: Paths = {}
    with suppress(SettingError):
        own = local_wheels(service)
    rebuild = partial(_fetch, "rebuild_wheels", indexes=service.runtime.indexes)
    paths = _gather(file, [blob for blob in blobs if is_built(blob.url)], own, rebuild)
    return _gather(file, blobs, own | paths, partial(_fetch, "fetch"))


def image_files(file: FleetFile, blobs: Sequence[Blob]) -> Paths:
    return _gather(file, blobs, {}, lambda rest: _fetch("fetch_layers", rest))


def model_files(
    file: FleetFile, service: Service, commit: str | None, blobs: Sequence[Blob]
) -> Paths:
    def download(rest: Sequence[Blob]) -> list[Path]:
        if not commit:
            return _fetch("fetch", rest)
        names, repository = [blob.name for blob in rest], service.model.location
        folder = work(repository, "download", repository=repository, commit=commit, files=names)
        return [Path(folder, name) for name in names]

    here = blobs if service.model.is_here else []
    own = {blob.name: model_folder(service) / blob.name for blob in here}
    return _gather(file, blobs, own, download)


def _gather(
    file: FleetFile,
    blobs: Sequence[Blob],
    own: Mapping[str, Path],
    download: Callable[[Sequence[Blob]], list[Path]],
) -> Paths:
    found = {blob.name: own.get(blob.name) or in_bundle(file, blob) for blob in blobs}
    paths = {name: path for name, path in found.items() if path}
    if rest := [blob for blob in blobs if blob.name not in paths]:
        paths |= zip((blob.name for blob in rest), download(rest), strict=True)
    return paths


def _fetch(verb: str, blobs: Sequence[Blob], **more: Any) -> list[Path]:
    title = blobs[0].name[:40] + (f" and {len(blobs) - 1} more" if blobs[1:] else "")
    return list(map(Path, work(title, verb, blobs=[blob.model_dump() for blob in blobs], **more)))
