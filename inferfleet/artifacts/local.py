"""Models, wheels and `files` that lie on the controller, named by their content."""

import hashlib
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from glob import glob
from pathlib import Path

from inferfleet.artifacts.cache import cache_folder
from inferfleet.engines import ENGINES
from inferfleet.errors import SettingError
from inferfleet.fleet import Secret, Service
from inferfleet.fleet.lock import Blob
from inferfleet.plan.ids import sha256
from inferfleet.plan.release.spec import File
from inferfleet.plan.software import models
from inferfleet.plan.software.model_files import ModelFolder, check_whole
from inferfleet.plan.software.shapes import Shape
from inferfleet.plan.software.wheels import read_name
from inferfleet.probe.host.models import describe_model
from inferfleet.probe.survey import list_files

BLOCK = 1 << 24

# Takes a file's name, the bytes hashed so far and its size.
Report = Callable[[str, int, int], None]


def attachments(service: Service, for_bench: bool = False, hashes: bool = True) -> dict[str, File]:
    """Each file or folder of `files` goes into the working folder under its own name."""
    keys = ("bench", "files") if for_bench else ("files",)
    settings = (service.api_key, *service.env.values())
    secrets = {s.file.resolve() for s in settings if isinstance(s, Secret) and s.file}
    files = {}
    for index, path in enumerate(service.bench.files if for_bench else service.files):
        for name in _listing(path, *keys, index):
            file = path / name
            if file.resolve() in secrets:
                raise SettingError(f"{file} is a secret. Keep it out of files.", *keys, index)
            executable = bool(file.stat().st_mode & 0o100)
            digest = digest_of(file) if hashes else ""
            files[Path(path.name, name).as_posix()] = File(file, digest, executable)
    return files


def local_wheels(service: Service, only: int | None = None) -> dict[str, Path]:
    """The runtime's wheels on this machine, by file name; or those of one entry of `wheels`."""
    found: dict[str, Path] = {}
    for index, source in enumerate(service.runtime.wheels):
        if not source.folder or only not in (None, index):
            continue
        keys, plain = ("runtime", "wheels", index), source.path
        if plain.is_dir():
            paths = sorted(plain.glob("[!.]*.whl"))
        elif plain.exists():
            paths = [plain]
        else:
            names = glob(os.path.expanduser(source.written), root_dir=source.folder, recursive=True)
            paths = sorted(source.folder / name for name in names)
        if not paths:
            raise SettingError(f"no wheel matches {plain}. Paths start at the fleet file.", *keys)
        for path in (Path(os.path.abspath(path)) for path in paths):
            read_name(path.name)
            if not zipfile.is_zipfile(path):
                raise SettingError(f"{path} is not a whole wheel. Copy or build it again.", *keys)
            if found.setdefault(path.name, path) != path:
                raise SettingError(f"{path.name} is in two folders. Keep one.", *keys)
    return found


def blob_of(path: Path, name: str | None = None) -> Blob:
    return Blob(name=name or path.name, size=path.stat().st_size, sha256=digest_of(path))


def model_folder(service: Service) -> Path:
    path = Path(service.model.location)
    return path if path.is_dir() else path.parent


def local_model(service: Service, report: Report | None = None) -> models.Model:
    selection = local_selection(service)
    digests = [digest_of(model_folder(service) / name, report) for name in selection.files]
    return models.Model(models.model_id(service, selection, digests), selection)


def local_selection(service: Service) -> models.Selection:
    """Found whole, from names and sizes alone."""
    path, engine = Path(service.model.location), ENGINES[service.engine]
    folder = ModelFolder(**describe_model(path))
    if not folder.sizes:
        check_whole(service, folder, ())
    names = _listing(path, "model")
    if path.is_dir():
        selection = models.select_files(service, engine, names)
    else:
        selection = models.select_named_file(engine, path.name, os.listdir(path.parent))
    check_whole(service, folder, selection.files)
    return selection


def model_blobs(service: Service, model: models.Model) -> list[Blob]:
    return [blob_of(model_folder(service) / name, name) for name in model.selection.files]


def local_shape(service: Service) -> Shape | None:
    return ModelFolder(**describe_model(Path(service.model.location))).shape()


def _listing(path: Path, *keys: str | int) -> list[str]:
    names = list_files(path)
    if names is None:
        raise SettingError(f"{path} does not exist. Paths start at the fleet file.", *keys)
    if not names:
        raise SettingError(f"{path} holds no files.", *keys)
    for file in (path / name for name in names):
        if not file.is_file() or not os.access(file, os.R_OK):
            raise SettingError(f"{file} is not a file that you may read.", *keys)
    return list(names)


def digest_of(path: Path, report: Report | None = None) -> str:
    """Remembered for large files, so that a rerun does not read the weights again."""
    status = path.stat()
    if status.st_size < BLOCK:
        return sha256(path.read_bytes())
    stamp = f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = cache_folder() / "digests" / sha256(os.fsencode(stamp))
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
            if report:
                report(path.name, file.tell(), status.st_size)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest.hexdigest())
    return digest.hexdigest()
