"""A service's life on a host: switched to a release, proved, stopped, removed."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from inferfleet.agent import images, jobs, pauses, store
from inferfleet.agent.account import engine_owner, remove_account
from inferfleet.agent.supervision import start, supervisor
from inferfleet.agent.system import delete, point, run, write_file, write_json
from inferfleet.probe.containers import our_images
from inferfleet.probe.endpoint import port_problem
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import CACHES, STORES, Layout, ServiceFolder, link_name, read_json

STATE_FORMAT = 1

_OVERTAKEN = "someone else has deployed here since the survey. Run again."


def switch(layout: Layout, name: str, **order: Any) -> str | None:
    """Stop what runs, start the release that `install` is given, and return the previous one."""
    install(layout, name, **order)
    start(layout.service(name))
    return link_name(layout.service(name).previous)


def install(
    layout: Layout, name: str, release: str, secrets: str, needs: list[str], origin: dict[str, Any]
) -> None:
    """Stop what runs, and make `release` the one to start.

    `needs` are the paths that it cannot start without; `origin` is kept in the state.
    """
    service = layout.service(name)
    manifest = read_json(service.release(release) / "release.json")
    images_here = {f"images/{item}" for item in our_images(layout)}
    if not manifest or not all(p in images_here or (layout.root / p).exists() for p in needs):
        raise Failure(
            f"release {release}, its runtime or its model is not on the host, so nothing was "
            "stopped. Run install_runtimes, fetch_models and write_releases before roll_out."
        )
    jobs.cancel(service)
    supervisor(layout).stop(service)
    # Otherwise another program could answer in the engine's place, and pass for it.
    own = [] if manifest.get("batch") else [(manifest["bind"], p) for p in manifest["ports"]]
    for address, port in own + [("0.0.0.0", port) for port in manifest.get("internal_ports", [])]:
        if problem := port_problem(address, port):
            raise Failure(f"{problem}, and the old engine is stopped. Change port or bind.")
    _remember_previous(service, release)
    has_retired = link_name(service.previous) == link_name(service.current)
    previous_pin = service.state().get("pin" if has_retired else "previous_pin")
    state = {"format": STATE_FORMAT, "started": time.time(), "replicas": len(manifest["ports"])}
    write_json(service.state_file, {**state, **origin, "previous_pin": previous_pin})
    point(service.current, service.release(release))
    write_file(service.secrets_file, secrets.encode(), mode=0o600, owner=engine_owner(layout))


def start_again(layout: Layout, name: str) -> None:
    """Start the current release of a service that was stopped."""
    start(layout.service(name))


def close_ports(layout: Layout, name: str) -> None:
    """Put back the rules that something has flushed, and leave the engine running."""
    run("systemctl", "reload", layout.service(name).unit("*"))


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
    pauses.mark(service, None)
    supervisor(layout).disable(service)
    supervisor(layout).stop(service)
    pauses.resume(layout, batch=name)


def remove(layout: Layout, name: str) -> None:
    service = layout.service(name)
    stop(layout, name)
    supervisor(layout).uninstall(service)
    delete(service.path)


def uninstall(layout: Layout) -> None:
    """Take away what services share. The lock goes last, so that a rerun finds what is left."""
    if layout.services():
        raise Failure(_OVERTAKEN)
    remove_account(layout)
    images.remove_images(layout)
    for name in STORES:
        store.empty(layout, name)
    for name in ("services", CACHES, "home", "lock"):
        delete(layout.root / name)
    with suppress(OSError):
        layout.root.rmdir()
