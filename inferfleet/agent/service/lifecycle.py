"""A service's life on a host: switched to a release, verified, stopped, removed."""

from __future__ import annotations

import ipaddress
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from inferfleet.agent.background import jobs
from inferfleet.agent.host import needrestart, system
from inferfleet.agent.host.account import engine_owner, remove_account
from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.host.reserve import naming_a_full_disk, reserve_file
from inferfleet.agent.process import pauses, watchdog
from inferfleet.agent.process.supervision import start, supervisor
from inferfleet.agent.rpc import wire
from inferfleet.agent.service.secret_names import NAMES
from inferfleet.agent.storage import caches, images, store
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import exports, link_name, read_manifest
from inferfleet.probe.host.containers import our_images
from inferfleet.probe.host.ports import with_owner
from inferfleet.probe.layout import CACHES, OPEN, STORES, Layout, ServiceFolder
from inferfleet.probe.masking import parse_exports
from inferfleet.probe.records import Manifest, Proof, listens
from inferfleet.probe.service.checkpoints import describe, read_checkpoint
from inferfleet.probe.service.endpoint import port_problem

STATE_FORMAT = 1


class StartRequest(TypedDict):
    """The arguments of `install` and `switch`."""

    name: str
    release: str
    secrets: str
    needs: list[str]
    origin: dict[str, Any]
    is_staged: bool


def switch(
    layout: Layout,
    name: str,
    release: str,
    secrets: str,
    needs: list[str],
    origin: dict[str, Any],
    is_staged: bool = False,
) -> str | None:
    """Stop what runs, start `release`, and return the previous one."""
    install(layout, name, release, secrets, needs, origin, is_staged)
    start_again(layout, name)
    return link_name(layout.service(name).previous)


def install(
    layout: Layout,
    name: str,
    release: str,
    secrets: str,
    needs: list[str],
    origin: dict[str, Any],
    is_staged: bool = False,
) -> None:
    """Stop what runs, and make `release` the one to start.

    `needs` are the paths that it cannot start without; `origin` is kept in the state. With
    `is_staged`, a copy of the release that waits in staged/ takes the place of the one there is.
    """
    service = layout.service(name)
    folder = require_staged(layout, name, release, needs, is_staged)
    manifest = read_manifest(Path(folder))
    halt(layout, name)
    # Otherwise another program could answer in the engine's place, and pass for it.
    if problem := await_ports(layout, manifest, 0):
        raise Failure(f"{problem}, and the old engine is stopped. Change port or bind.")
    # A run that was cut short may have left the cache aside.
    caches.settle_cache(layout, name, was_at_fault=False)
    previous_pin = _remember_previous(service, release)
    state = {"format": STATE_FORMAT, "started": time.time(), "replicas": len(manifest["ports"])}
    values, owner = parse_exports(secrets), engine_owner(layout)
    if values.keys() - service.secrets().keys():
        # A reboot may start either release, and neither must find its key missing.
        both = exports(values | service.secrets())
        system.write_file(service.secrets_file, both.encode(), mode=0o600, owner=owner)
    # With a copy of the manifest, a damaged release still has its ports, its cards and its model.
    origin = {NAMES: sorted(values), **origin, "manifest": manifest}
    system.write_json(service.state_file, {**state, **origin, "previous_pin": previous_pin})
    system.delete(service.verdicts)
    if Path(folder) != service.release(release):
        system.delete(service.release(release))
        system.make_folder(service.release(release).parent)
        system.rename(Path(folder), service.release(release))
    system.delete(service.staged(release).parent)
    system.point(service.current, service.release(release))
    system.write_file(service.secrets_file, secrets.encode(), mode=0o600, owner=owner)


def require_staged(
    layout: Layout,
    name: str,
    release: str,
    needs: list[str],
    is_staged: bool,
    secrets: str = "",
    origin: dict[str, Any] | None = None,
) -> str:
    """Fail unless `install` could use these arguments. Returns the release's folder."""
    service = layout.service(name)
    has_copy = is_staged and service.staged(release).exists()
    folder = service.staged(release) if has_copy else service.release(release)
    if not read_manifest(folder) or lacking(layout, needs):
        raise Failure(
            f"release {release}, its runtime or its model is not on the host, so nothing was "
            "stopped. Run stage, or install_runtimes, fetch_models and write_releases, before "
            "roll_out."
        )
    return str(folder)


def lacking(layout: Layout, needs: list[str]) -> list[str]:
    images_here = {f"images/{item}" for item in our_images(layout)}
    return [path for path in needs if path not in images_here and not (layout.root / path).exists()]


def halt(layout: Layout, name: str) -> None:
    """Stop the engines but leave them enabled, so that a reboot in the switch brings them back."""
    jobs.cancel(layout.service(name))
    supervisor(layout).stop(layout.service(name))


def await_ports(layout: Layout, manifest: Manifest, seconds: float) -> str | None:
    """What still keeps a release from one of its ports after `seconds`, if anything does."""
    ports = [(manifest["bind"], port) for port in manifest.get("ports", []) if listens(manifest)]
    ports += [("0.0.0.0", port) for port in manifest.get("internal_ports", [])]

    def problems() -> list[tuple[str, int]]:
        return [(text, port) for address, port in ports if (text := port_problem(address, port))]

    system.wait_for(lambda: not problems() or wire.hung_up.is_set(), seconds)
    return next((with_owner(*problem) for problem in problems()), None)


def admit_gateway(layout: Layout, name: str, addresses: list[str]) -> None:
    """Name the addresses that may reach the replicas, those that run included."""
    service = layout.service(name)
    lines = "".join(f"{ipaddress.ip_address(address)}\n" for address in addresses)
    system.write_file(service.gateway_file, lines.encode())
    if service.manifest().get("gateway") and service.manifest().get("closed_ports"):
        # It fails for a replica that is not running, which reads the file as it starts.
        system.run("systemctl", "reload", service.unit("*"), check=False)


def start_again(layout: Layout, name: str) -> None:
    """Start the current release of a service that was stopped."""
    with naming_a_full_disk(layout):
        start(layout.service(name))
    # A full disk must not fail a start that has worked. The next survey finds it stopped.
    with suppress(OSError, Failure):
        watchdog.start_watchdog(layout)


def close_ports(layout: Layout, name: str) -> None:
    """Restore the rules that something has flushed, and leave the engine running."""
    system.run("systemctl", "reload", layout.service(name).unit("*"))


def _remember_previous(service: ServiceFolder, release: str) -> Any:
    """`previous` is the last release with a proof from before the rollout. Returns its pin."""
    before = read_checkpoint(service, OPEN) or describe(service)
    has_retired = before["proof"] and before["release"] != release
    previous = before["release"] if has_retired else before["previous"]
    if previous and previous != release:
        system.point(service.previous, service.release(previous))
    else:
        system.delete(service.previous)
    return before["state"].get("pin" if has_retired else "previous_pin")


def set_proof(layout: Layout, name: str, release: str | None, proof: Proof | None) -> None:
    """Record that the running release has passed, or, with None, that it has yet to."""
    service = layout.service(name)
    if link_name(service.current) != release:
        raise Failure(OVERTAKEN)
    if proof:
        store_proof(layout, name, proof)
        watchdog.mark_verified(service)
    system.write_json(service.state_file, {**service.state(), "proof": proof and proof["key"]})


def store_proof(layout: Layout, name: str, proof: Proof) -> None:
    folder = layout.service(name).proof(proof["key"])
    system.make_folder(folder)
    # The probe has left its records there, and a proof must not outlast them.
    system.flush_tree(folder)
    system.flush(folder.parent)
    system.write_json(folder / "proof.json", proof)


def stop(layout: Layout, name: str) -> None:
    service = layout.service(name)
    jobs.cancel(service)
    pauses.mark(service, None)
    supervisor(layout).disable(service)
    supervisor(layout).stop(service)
    system.delete(service.verdicts)
    pauses.resume(layout, batch=name)
    watchdog.retire_watchdog(layout)


def remove(layout: Layout, name: str) -> None:
    service = layout.service(name)
    stop(layout, name)
    supervisor(layout).uninstall(service)
    store.mark_as_ours(service)
    system.delete(service.path)


def uninstall(layout: Layout) -> None:
    """Take away what services share. The lock goes last, so that a rerun finds what is left."""
    if layout.services() or layout.gateways():
        raise Failure(OVERTAKEN)
    watchdog.remove_watchdog(layout)
    remove_account(layout)
    needrestart.remove_rule(layout)
    images.remove_images(layout)
    for name in STORES:
        store.empty(layout, name)
    system.delete(reserve_file(layout))
    system.delete(layout.maintenance_file)
    for name in ("services", "gateways", CACHES, "home", layout.history_file.name, "lock"):
        system.delete(layout.root / name)
    with suppress(OSError):
        layout.root.rmdir()
