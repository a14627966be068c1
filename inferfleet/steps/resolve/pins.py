"""Turns what a service asks for into exact files with hashes. For `serve` and `lock` alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from inferfleet.artifacts import local
from inferfleet.artifacts.staleness import changed_wheels
from inferfleet.engines import ENGINES
from inferfleet.errors import Failure, SettingError, suggest
from inferfleet.fleet import Service
from inferfleet.fleet.lock import Blob, ImagePin, ModelPin, RuntimePin, Target
from inferfleet.plan.software import wheels
from inferfleet.plan.software.locks import model_request, runtime_request, suits
from inferfleet.plan.software.model_files import ModelFolder, check_whole
from inferfleet.plan.software.models import DESCRIPTION_FILES, Model, select_files
from inferfleet.plan.software.runtimes import conda_platform, wanted_packages
from inferfleet.plan.software.shapes import CONFIG
from inferfleet.probe.host.models import INDEX_SUFFIX, shards_of, small_text
from inferfleet.steps.console import progress
from inferfleet.steps.rpc.worker import work


def pin_runtime(service: Service, target: Target, known: Sequence[RuntimePin] = ()) -> RuntimePin:
    """One of the `known` pins if it still holds, so that nothing upstream restarts a fleet.

    Otherwise it keeps what it can of the first of them.
    """
    if pin := still_holding(service, target, known):
        return pin
    try:
        return _resolve(service, target, known)
    except Failure as failure:
        raise SettingError(str(failure), "runtime") from None


def still_holding(
    service: Service, target: Target, pins: Sequence[RuntimePin]
) -> RuntimePin | None:
    suitable = (pin for pin in pins if suits(pin, target, service))
    return next((pin for pin in suitable if not changed_wheels(service, pin)), None)


def _resolve(service: Service, target: Target, known: Sequence[RuntimePin]) -> RuntimePin:
    runtime = service.runtime
    pin = RuntimePin(asked=runtime_request(service) or "", target=target)
    old = next((one for one in known if one.target.arch == target.arch), pin)
    if packages := wanted_packages(service, ENGINES[service.engine]):
        return pin.model_copy(update={"conda": _solve(packages, target)})
    if runtime.has_wheels:
        pin = _with_wheels(pin, service, old)
    if old.image and old.asked.endswith(f"image {runtime.image}"):
        pin = pin.model_copy(update={"image": old.image})
    elif runtime.image and not runtime.image.is_on_hosts:
        image = runtime.image
        found = work(image.name, "resolve_image", image=asdict(image), arch=target.arch)
        pin = pin.model_copy(update={"image": ImagePin(**found)})
    return pin


def _solve(packages: Sequence[str], target: Target) -> list[Blob]:
    request = {"platform": conda_platform(target.arch, target.glibc), "glibc": target.glibc}
    return [Blob(**one) for one in work(packages[0], "solve_conda", packages=packages, **request)]


def _with_wheels(pin: RuntimePin, service: Service, old: RuntimePin) -> RuntimePin:
    runtime, target, own = service.runtime, pin.target, local.local_wheels(service)
    if runtime.image:
        target = target.model_copy(update={"glibc": wheels.IMAGE_GLIBC})
    files = _listed_wheels(service)
    python = wheels.python_for(runtime, target, files)
    wheels.check_distinct(list(files))
    wheels.check_wheels(list(files), python, target)
    wanted = _requirements(service, files)
    no_deps = list(wanted) if runtime.no_deps is True else runtime.no_deps or []
    for name in (name for name in no_deps if name not in wanted):
        message = f"{name} is not among the packages or wheels. {suggest(name, wanted)}"
        raise SettingError(message, "runtime", "no_deps")
    request = {"no_deps": no_deps, "indexes": runtime.indexes, "target": target.model_dump()}
    request["preferred"] = dict(wheels.read_name(wheel.name)[:2] for wheel in old.all_wheels)
    found = work("wheels", "resolve_wheels", requirements=wanted, python=python, **request)
    blobs = {name: Blob(**blob) for name, blob in found.items()}
    blobs |= {wheels.read_name(file)[0]: local.blob_of(path) for file, path in own.items()}
    conda: list[Blob] = []
    if not runtime.image and python != target.python:
        is_same = (old.python, old.target) == (python, target)
        conda = (is_same and old.conda) or _solve([f"python {python}.* *_cp*"], target)
    update = {
        "python": python,
        "conda": conda,
        "dependencies": [blobs[name] for name in sorted(blobs) if name not in wanted],
        "wheels": [blobs[name] for name in _in_order(service, wanted) if name in blobs],
    }
    return pin.model_copy(update=update)


def _listed_wheels(service: Service) -> dict[str, str]:
    """Each wheel's file name and URL, in the fleet file's order."""
    files: dict[str, str] = {}
    for index, source in enumerate(service.runtime.wheels):
        if source.folder:
            paths = local.local_wheels(service, index)
            files |= {name: path.as_uri() for name, path in paths.items()}
        else:
            files[wheels.file_name(source.written)] = source.written
    return files


def _requirements(service: Service, files: Mapping[str, str]) -> dict[str, str]:
    lines: dict[str, list[str]] = {}
    for text in service.runtime.packages:
        lines.setdefault(canonicalize_name(Requirement(text).name), []).append(text)
    for file, url in files.items():
        name = wheels.read_name(file)[0]
        lines.setdefault(name, []).append(f"{name} @ {url}")
    return {name: "\n".join(texts) for name, texts in lines.items()}


def _in_order(service: Service, names: Iterable[str]) -> list[str]:
    """As listed, except that an engine comes last, and what it is built on first."""
    known = ENGINES[service.engine].wheels
    engines = known.names if known else {}
    first = [name for needs in engines.values() for name in needs]
    return sorted(names, key=lambda n: (n in engines, first.index(n) if n in first else len(first)))


def pin_model(service: Service, served: Model | None = None) -> ModelPin:
    """A hub model that hosts have `served` keeps its commit and its files, and so its name."""
    try:
        if service.model.where == "hub":
            return _pin_hub_model(service, served)
        return _pin_local_model(service)
    except Failure as failure:
        raise SettingError(str(failure), "model") from None


def _pin_local_model(service: Service) -> ModelPin:
    with hashing(service.model.name) as report:
        model = local.local_model(service, report)
    return ModelPin(
        asked=model_request(service) or "",
        entry=model.selection.entry,
        convert=model.selection.convert,
        files=local.model_blobs(service, model),
    )


@contextmanager
def hashing(title: str) -> Iterator[local.Report]:
    with progress(f"{title} (MB)") as report:
        yield lambda file, done, size: report(file, done // 10**6, size // 10**6)


def check_local_conversion(service: Service, pin: ModelPin) -> None:
    """A hub model's is checked as it is pinned."""
    if pin.convert and not pin.commit:
        try:
            work(service.model.name, "check_convertible", folder=str(local.model_folder(service)))
        except Failure as failure:
            raise SettingError(str(failure), "model") from None


def _pin_hub_model(service: Service, served: Model | None) -> ModelPin:
    repository = service.model.location
    revision = served.commit if served else service.model.revision
    found = work(repository, "list_repository", repository=repository, revision=revision)
    where = {"repository": repository, "commit": found["commit"]}
    engine = ENGINES[service.engine]
    selection = served.selection if served else select_files(service, engine, found["files"])
    if selection.convert:
        # The small files settle it, before the weights are downloaded.
        files = [file for file in selection.files if file in DESCRIPTION_FILES]
        folder = work(repository, "download", **where, files=files)
        work(repository, "check_convertible", folder=folder)
    pin = ModelPin(
        asked=model_request(service) or "",
        commit=found["commit"],
        entry=selection.entry,
        convert=selection.convert,
        files=hub_files(repository, found["commit"], selection.files),
    )
    check_whole(service, _hub_folder(repository, pin), selection.files)
    return pin


def hub_files(repository: str, commit: str, names: Sequence[str]) -> list[Blob]:
    found = work(repository, "describe_files", repository=repository, commit=commit, files=names)
    return [Blob(**blob) for blob in found]


def with_shape(service: Service, pin: ModelPin) -> ModelPin:
    """Read its config.json, for the checks of fit."""
    shape = None
    if not pin.commit:
        shape = local.local_shape(service)
    elif any(file.name == CONFIG for file in pin.files):
        try:
            shape = _hub_folder(service.model.location, pin, with_config=True).shape()
        except Failure as failure:
            raise SettingError(str(failure), "model") from None
    return pin.model_copy(update={"shape": shape and asdict(shape)})


def _hub_folder(repository: str, pin: ModelPin, with_config: bool = False) -> ModelFolder:
    """From its small files, before any weights are downloaded."""
    sizes = {file.name: file.size for file in pin.files}
    indexes = [name for name in sizes if name.endswith(INDEX_SUFFIX)]
    names = [*indexes, CONFIG] if with_config else indexes
    if not names:
        return ModelFolder(sizes)
    path = Path(work(repository, "download", repository=repository, commit=pin.commit, files=names))
    config = small_text(path / CONFIG) if with_config else None
    return ModelFolder(sizes, config, {name: shards_of(path / name) for name in indexes})
