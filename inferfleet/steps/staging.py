"""Puts runtimes, models and releases on the hosts, while the old release goes on serving."""

from functools import partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from pyinfra.api.operation import OperationMeta

from inferfleet.artifacts.local import model_folder
from inferfleet.plan.models import CONVERTED_FILE
from inferfleet.steps.changes import Change, apply
from inferfleet.steps.planning import servers
from inferfleet.steps.run import HostPlan
from inferfleet.steps.server import Server
from inferfleet.steps.transfer import Entry, send, store, whole_folder
from inferfleet.steps.worker import work


def install_runtimes(plan: HostPlan) -> OperationMeta:
    """Build each engine's environment once, on the controller, and send it where it is lacking."""
    changes = [
        Change(f"install runtime {item}", partial(_install_runtime, server, item))
        for item, server in _lacking(plan, "runtimes").items()
    ]
    tool = supervisord_item(plan)
    if tool and tool not in plan.seen.stores["tools"] and servers(plan):
        changes.append(Change(f"install {tool}", partial(_install_supervisord, plan, tool)))
    return apply(plan, "Install runtimes", changes)


def fetch_models(plan: HostPlan) -> OperationMeta:
    """Download and convert each model on the controller, once, and send it likewise."""
    changes = [
        Change(f"fetch model {item}", partial(_fetch_model, server, item))
        for item, server in _lacking(plan, "models").items()
    ]
    return apply(plan, "Fetch models", changes)


def write_releases(plan: HostPlan) -> OperationMeta:
    """Write each new release beside the one that runs."""
    changes = [
        Change(
            f"write release {server.deployment.release.id} of {server.name}",
            partial(_write_release, server),
        )
        for server in servers(plan)
        if not server.deployment.release_is_in_place
    ]
    return apply(plan, "Write releases", changes)


def supervisord_item(plan: HostPlan) -> str | None:
    needed = plan.seen.supervisor == "supervisord"
    return f"supervisor-{version('supervisor')}" if needed else None


def _lacking(plan: HostPlan, kind: str) -> dict[str, Server]:
    return {item: server for server in servers(plan) if (item := server.deployment.lacks(kind))}


def _install_runtime(server: Server, item: str) -> None:
    plan, environment = server.plan, server.deployment.blueprint.environment
    request = {
        "packages": environment.packages,
        "platform": environment.platform,
        "glibc": plan.seen.machine["glibc"],
        "prefix": environment.location(plan.seen.layout),
    }

    def build() -> dict[str, Entry]:
        return whole_folder(Path(work(item, "build_environment", **request)))

    store(plan, "runtimes", item, plan.run.once(tuple(request.values()), build))


def _install_supervisord(plan: HostPlan, item: str) -> None:
    """It is pure Python, so the controller's own copy runs on any host."""
    entries = {
        f"supervisor/{name}": entry
        for name, entry in whole_folder(Path(str(files("supervisor")))).items()
        if not name.startswith("tests/") and "__pycache__" not in name
    }
    store(plan, "tools", item, entries)


def _fetch_model(server: Server, item: str) -> None:
    plan = server.plan
    store(plan, "models", item, plan.run.once(("fetch", item), lambda: _model_entries(server)))


def _model_entries(server: Server) -> dict[str, Entry]:
    source, model = server.service.model, server.deployment.blueprint.model
    names, convert = model.selection.files, model.selection.convert
    if source.where == "hub":
        request = {"repository": source.location, "commit": model.commit, "files": names}
        folder = work(source.name, "download", **request)
    else:
        folder = str(model_folder(server.service))
    if convert:
        request = {"folder": folder, "files": names, "quantization": convert, "name": model.id}
        folder, names = work(source.name, "convert", **request), (CONVERTED_FILE,)
    return {name: Entry(Path(folder, name)) for name in names}


def _write_release(server: Server) -> None:
    release = server.deployment.release
    entries = {name: Entry(file.content, file.executable) for name, file in release.files.items()}
    send(server.plan, "put_release", release.id, entries, name=server.name, release=release.id)
