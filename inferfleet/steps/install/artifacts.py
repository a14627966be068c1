"""Makes an artifact of each thing that a host's stores can hold."""

import platform
import re
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import uv

from inferfleet.agent.storage.store import entries_of, site_of
from inferfleet.artifacts.loadgen import PACKAGE as LOADGEN
from inferfleet.artifacts.loadgen import installed_loadgen
from inferfleet.artifacts.local import digest_of
from inferfleet.errors import Failure
from inferfleet.fleet import FleetFile, Service
from inferfleet.fleet.lock import Blob, ImagePin, RuntimePin, Target
from inferfleet.plan.software.models import CONVERTED_FILE, Model
from inferfleet.plan.software.runtimes import conda_platform
from inferfleet.plan.software.wheels import rank
from inferfleet.probe.layout import SUPERVISOR_PREFIX
from inferfleet.steps.context.run import HostPlan, Run
from inferfleet.steps.install.transfer import Artifact, Content, Entry, describe
from inferfleet.steps.resolve import sources
from inferfleet.steps.resolve.models import model_pin, service_of
from inferfleet.steps.resolve.pins import hub_files
from inferfleet.steps.resolve.sources import Paths
from inferfleet.steps.rpc.worker import work

UV = f"uv-{version('uv')}"
SUPERVISOR = SUPERVISOR_PREFIX + version("supervisor")


def conda_artifact(
    plan: HostPlan, service: Service, item: str, packages: Sequence[str], pin: RuntimePin | None
) -> Artifact:
    machine = plan.seen.machine
    request = {
        "packages": tuple(packages),
        "platform": conda_platform(machine["arch"], machine["glibc"]),
        "glibc": pin.target.glibc if pin else machine["glibc"],
        "prefix": str(plan.seen.layout.stored("runtimes", item)),
    }

    def build() -> Artifact:
        paths = sources.package_files(plan.run.file, service, pin.conda) if pin else {}
        verify(pin.conda if pin else [], paths)
        folder = work(item, "build_environment", **request, archives=list(map(str, paths.values())))
        entries = work(item, "list_environment", folder=folder)
        return Artifact("runtimes", item, entries, lambda some: {n: Path(folder, n) for n in some})

    return plan.run.call_once(build, key=tuple(request.values()))


def wheels_artifact(file: FleetFile, service: Service, item: str, pin: RuntimePin) -> Artifact:
    entries = [_entry(file, blob, blob.url) for blob in pin.all_wheels]
    locate = _by_name(pin.all_wheels, lambda blobs: sources.package_files(file, service, blobs))
    return Artifact("packages", item, entries, locate)


def image_artifact(file: FleetFile, item: str, pin: ImagePin) -> Artifact:
    blobs = list({blob.name: blob for blob in [pin.config, *pin.layers]}.values())
    locate = _by_name(blobs, lambda some: sources.image_files(file, some))
    return Artifact("packages", item, [_entry(file, blob, None) for blob in blobs], locate)


def model_artifact(run: Run, name: str, model: Model, companion: str | None = None) -> Artifact:
    service, pin = service_of(run, name, companion), model_pin(run, name, companion)

    def blobs() -> Sequence[Blob]:
        names, commit = model.selection.files, model.commit or ""
        return pin.files if pin else hub_files(service.model.location, commit, names)

    def locate(some: Sequence[Blob]) -> Paths:
        return sources.model_files(run.file, service, model.commit, some)

    if model.selection.convert:
        folder = _convert(model, blobs(), locate)
        return _artifact_of("models", model.id, {CONVERTED_FILE: Path(folder, CONVERTED_FILE)})
    wanted = (not pin and _as_a_host_has_it(run, model.id)) or blobs()
    hub = work(service.model.name, "hub_access") if model.commit else {}
    base = hub and f"{hub['endpoint']}/{service.model.location}/resolve/{model.commit}"
    entries = [_entry(run.file, b, f"{base}/{quote(b.name)}" if base else None) for b in wanted]
    headers = {site_of(hub["endpoint"]): hub["headers"]} if hub else {}
    return Artifact("models", model.id, entries, _by_name(wanted, locate), headers)


def _as_a_host_has_it(run: Run, item: str) -> list[Blob]:
    """So that a host can be added to a fleet that has no way to the hub."""
    for plan in (plan for plan in run.plans.values() if plan.seen.has("models", item)):
        if entries := plan.agent.remote(entries_of)(store="models", item=item):
            return [Blob(name=e["name"], size=e["size"], sha256=e["sha256"]) for e in entries]
    return []


def _convert(model: Model, blobs: Sequence[Blob], locate: Callable[[Sequence[Blob]], Paths]) -> str:
    paths = locate(blobs)
    verify(blobs, paths)
    request = {"quantization": model.selection.convert, "name": model.id}
    inputs = {name: str(path) for name, path in paths.items()}
    return str(work(model.id, "convert_files", files=inputs, **request))


def verify(blobs: Sequence[Blob], paths: Mapping[str, Path]) -> None:
    """For files that are used here. Those that are sent on, the host verifies."""
    for blob in blobs:
        if digest_of(paths[blob.name]) != blob.sha256:
            message = f"{blob.name} fails its hash. It came from {paths[blob.name]}."
            raise Failure(f"{message} Replace or delete that, and run again.")


def supervisord_artifact() -> Artifact:
    """It is pure Python, so the controller's own copy runs on any host."""
    folder = Path(str(files("supervisor")))
    paths = {
        path.relative_to(folder.parent).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not {"tests", "__pycache__"} & {*path.relative_to(folder).parts}
    }
    return _artifact_of("tools", SUPERVISOR, paths)


def uv_artifact(target: Target) -> Artifact:
    """The controller's own copy where that runs on the host, else that release from an index."""
    program: Content = Path(uv.find_uv_bin())
    if (sys.platform, platform.machine()) != ("linux", target.arch):
        request = {"no_deps": [], "indexes": [], "python": "3.12", "target": target.model_dump()}
        found = work(UV, "resolve_wheels", requirements={"uv": UV.replace("-", "==")}, **request)
        with zipfile.ZipFile(work(UV, "fetch", blobs=[found["uv"]])[0]) as wheel:
            program = wheel.read(f"{UV}.data/scripts/uv")
    return _artifact_of("tools", UV, {"uv": program}, executable=True)


def loadgen_artifact(target: Target) -> Artifact:
    """Its one module, for the host's Python: the controller's own copy, or that release's wheel."""
    assert target.python, "a survey tells the host's Python"
    own = installed_loadgen()
    item = f"loadgen-{own.version}-python{target.python}-{target.arch}"
    tags = re.findall(r"^Tag: (\S+)", own.read_text("WHEEL") or "", re.MULTILINE)
    if any(rank(f"loadgen-0-{tag}.whl", target.python, target) is not None for tag in tags):
        paths = {str(path): Path(path.locate()) for path in own.files or ()}
        return _artifact_of("tools", item, {n: p for n, p in paths.items() if _is_loadgen(n)})
    wanted = {"requirements": {LOADGEN: f"{LOADGEN}=={own.version}"}, "no_deps": [LOADGEN]}
    request = {"indexes": [], "python": target.python, "target": target.model_dump()}
    try:
        found = work(item, "resolve_wheels", **wanted, **request)
    except Failure as failure:
        cause = "\n  ".join(str(failure).splitlines()[1:-1]) or failure
        raise Failure(
            f"no wheel of LoadGen {own.version} was found for this host's Python {target.python} "
            f"on {target.arch} with glibc {target.glibc}. Remove bench.loadgen, or measure from "
            f"another machine with inferfleet load URL --loadgen.\n  {cause}"
        ) from None
    with zipfile.ZipFile(work(item, "fetch", blobs=[found[LOADGEN]])[0]) as wheel:
        names = filter(_is_loadgen, wheel.namelist())
        return _artifact_of("tools", item, {name: wheel.read(name) for name in names})


def _is_loadgen(file: str) -> bool:
    return file.startswith("mlperf_loadgen.")


def _artifact_of(
    store: str, item: str, contents: Mapping[str, Content], executable: bool = False
) -> Artifact:
    entries = [describe(name, content, executable) for name, content in contents.items()]
    return Artifact(store, item, entries, lambda names: contents)


def _entry(file: FleetFile, blob: Blob, url: str | None) -> Entry:
    """Where there is a bundle, hosts do not even try the internet."""
    return blob.model_dump() | {"url": None if sources.in_bundle(file, blob) else url}


def _by_name(
    blobs: Sequence[Blob], locate: Callable[[Sequence[Blob]], Paths]
) -> Callable[[Sequence[str]], Paths]:
    by_name = {blob.name: blob for blob in blobs}
    return lambda names: locate([by_name[name] for name in names])
