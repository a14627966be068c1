"""A service's life on a host: switched to a release, proved, stopped, removed."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from inferfleet.agent import jobs, store, supervisord, systemd
from inferfleet.agent.account import engine_owner, make_private_folder, remove_account
from inferfleet.agent.system import delete, point, write_file, write_json
from inferfleet.probe.endpoint import port_problem
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import STORES, Layout, ServiceFolder, link_name, read_json

STATE_FORMAT = 1

_OVERTAKEN = "someone else has deployed here since the survey. Run again."


def _supervisor(layout: Layout) -> ModuleType:
    return systemd if layout.supervisor == "systemd" else supervisord


def switch(
    layout: Layout, name: str, release: str, secrets: str, needs: list[str], origin: dict[str, Any]
) -> str | None:
    """Stop what runs, start `release`, and return the previous release.

    `needs` are the paths that it cannot start without; `origin` is kept in the state.
    """
    service = layout.service(name)
    manifest = read_json(service.release(release) / "release.json")
    if not manifest or not all((layout.root / path).exists() for path in needs):
        raise Failure(
            f"release {release}, its runtime or its model is not on the host, so nothing was "
            "stopped. Run install_runtimes, fetch_models and write_releases before roll_out."
        )
    jobs.cancel(service)
    _supervisor(layout).stop(service)
    # Otherwise another program could answer in the engine's place, and pass for it.
    for port in manifest["ports"]:
        if problem := port_problem(manifest["bind"], port):
            raise Failure(f"{problem}, and the old engine is stopped. Change port or bind.")
    _remember_previous(service, release)
    state = {"format": STATE_FORMAT, "started": time.time(), "replicas": len(manifest["ports"])}
    write_json(service.state_file, {**state, **origin})
    point(service.current, service.release(release))
    write_file(service.secrets_file, secrets.encode(), mode=0o600, owner=engine_owner(layout))
    for replica in service.replicas():
        make_private_folder(layout, service.work(replica))
        _link_files(service.current / "files", service.work(replica))
    _supervisor(layout).start(service)
    return link_name(service.previous)


def _link_files(files: Path, work: Path) -> None:
    """Put the release's files in a working folder, in place of the last release's."""
    for path in work.iterdir():
        if path.is_symlink() and path.readlink().parent == files:
            path.unlink()
    for file in files.glob("*"):
        delete(work / file.name)
        (work / file.name).symlink_to(file)


def _remember_previous(service: ServiceFolder, release: str) -> None:
    """`previous` is somewhere to go back to, so only a release with a proof becomes it."""
    current = link_name(service.current)
    proved = {read_json(path).get("release") for path in service.path.glob("proofs/*/proof.json")}
    if current and current != release and current in proved:
        point(service.previous, service.release(current))
    elif link_name(service.previous) == release:
        delete(service.previous)


def set_proof(layout: Layout, name: str, release: str, proof: dict[str, Any] | None) -> None:
    """Record that the running release has passed, or, with None, that it is on trial."""
    service = layout.service(name)
    if link_name(service.current) != release:
        raise Failure(_OVERTAKEN)
    if proof:
        write_json(service.proof(proof["key"]) / "proof.json", proof)
    write_json(service.state_file, {**service.state(), "proof": proof and proof["key"]})


def stop(layout: Layout, name: str) -> None:
    service = layout.service(name)
    jobs.cancel(service)
    _supervisor(layout).disable(service)
    _supervisor(layout).stop(service)


def remove(layout: Layout, name: str) -> None:
    service = layout.service(name)
    stop(layout, name)
    _supervisor(layout).uninstall(service)
    delete(service.path)


def uninstall(layout: Layout) -> None:
    """Take away what services share. The lock goes last, so that a rerun finds what is left."""
    if layout.services():
        raise Failure(_OVERTAKEN)
    remove_account(layout)
    for name in STORES:
        store.empty(layout, name)
    for name in ("services", "home", "lock"):
        delete(layout.root / name)
    with suppress(OSError):
        layout.root.rmdir()
