"""Everything that planning needs to know about a host, in one pass that changes nothing."""

from __future__ import annotations

import errno
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from inferfleet.probe.commands import ask, ask_as_engine
from inferfleet.probe.files import digest_of, finished_items, link_name, read_json, read_text
from inferfleet.probe.host.containers import image_id, our_images
from inferfleet.probe.host.models import describe_model, small_text, walk
from inferfleet.probe.host.ports import (
    closable_ports,
    held_ports,
    is_exposed,
    listening_ports,
    port_owners,
)
from inferfleet.probe.host.system import describe_folders, describe_system
from inferfleet.probe.host.toolchain import describe_toolchain
from inferfleet.probe.layout import ENDED, LAST, MARKER, OPEN, STORES, Layout, ServiceFolder
from inferfleet.probe.records import is_worker
from inferfleet.probe.service import damage, watchdog
from inferfleet.probe.service.checkpoints import latest_proof, show_checkpoint
from inferfleet.probe.service.endpoint import are_healthy, bind_error, endpoints, explain_port
from inferfleet.probe.service.gateways import describe_gateway
from inferfleet.probe.service.history import deploying, drained
from inferfleet.probe.service.supervisors import mask_secrets, process_state, supervised, uptime
from inferfleet.probe.service.unused import leftovers

# Below the root folder: records that a run may replace or delete without needing what they say.
_UNREAD = (
    *("lock", "*.json", "services/*/*.json", "services/*/job/*.json"),
    *("services/*/bench/record.json", "services/*/failed/summary.json"),
    "services/*/staged/*/release.json",
)


def survey(
    layout: Layout,
    paths: list[str],
    ports: list[tuple[str, int]],
    texts: Sequence[str] = (),
    card_query: Sequence[str] = (),
    version_queries: dict[str, dict[str, Any]] | None = None,
    firewall: bool = False,
    driver: dict[str, Any] | None = None,
    images: Sequence[str] = (),
    names: Sequence[str] = (),
    runs_images: bool = True,
    models: Sequence[str] = (),
    toolchains: dict[str, dict[str, Any]] | None = None,
    volumes: Sequence[str] = (),
) -> dict[str, Any]:
    """`paths` are models and runtimes said to be on the host; `ports` are the ones we want.

    `images` are said to be on the host too, and `names` are the services that are to run there.
    `models` are the paths to look into, and `volumes` need only exist.
    """
    _refuse_newer_formats(layout)
    errors = {port: bind_error(address, port) for address, port in ports}
    problems = {port: explain_port(address, port, errors[port]) for address, port in ports}
    damaged = damage.store_damage(layout)
    stores = {
        store: [
            one for one in finished_items(layout.root / store) if f"{store}/{one}" not in damaged
        ]
        for store in STORES
    }
    out_of_reach = [] if layout == Layout() else Layout().services()
    queries = (version_queries or {}).items()
    running, held_images = survey_services(layout), our_images(layout)
    # Finding a port's owner goes through every process, and ours need no finding.
    taken = {port for port, problem in problems.items() if problem} - _own_ports(running)
    return {
        "root": str(layout.root),
        "supervisor": layout.supervisor,
        "installed": layout.lock_file.exists() or bool(running["services"]),
        "machine": {**_machine(), **({"cards": ask(card_query)} if card_query else {})},
        "system": describe_system(layout, driver, runs_images),
        "stores": {**stores, "images": held_images},
        "damaged": damaged,
        "folders": describe_folders(layout),
        "images": {name: image_id(layout, name) for name in images},
        "leftovers": leftovers(layout, names, held_images),
        "paths": {path: list_files(Path(path)) for path in paths},
        "models": {path: describe_model(Path(path)) for path in models if os.path.exists(path)},
        "missing_volumes": [path for path in volumes if not os.path.exists(path)],
        "stored_models": _stored_models(layout, running, names, stores["models"])
        if card_query
        else {},
        "toolchains": {
            name: describe_toolchain(layout, **query) for name, query in (toolchains or {}).items()
        },
        "port_problems": problems,
        "ports_in_use": [port for port, error in errors.items() if error == errno.EADDRINUSE],
        "port_owners": port_owners(sorted(taken)),
        **running,
        "deploying": deploying(layout),
        "system_services": [service.name for service in out_of_reach],
        "texts": {path: small_text(Path(path)) for path in texts},
        "queries": {name: ask_as_engine(layout, **query) for name, query in queries},
        "listening": listening_ports(),
        "firewall": closable_ports(layout) if firewall else None,
    }


def survey_services(layout: Layout) -> dict[str, Any]:
    """The part of the survey that a deploy changes."""
    counts = supervised(layout)
    names = sorted({*counts, *(service.name for service in layout.services())})
    folders = list(map(layout.service, names))
    services = {one.name: _service(one, counts.get(one.name, 0)) for one in folders}
    places = (
        pair for one in folders for pair in zip(services[one.name]["replicas"], endpoints(one))
    )
    asked = [(replica, where) for replica, where in places if replica["running"]]
    for (replica, _), answers in zip(asked, are_healthy([where for _, where in asked])):
        replica["answers"] = answers
    return {
        "services": services,
        "drained": drained(layout),
        "watchdog": watchdog.describe_watchdog(layout),
        "gateways": {gateway.path.name: describe_gateway(gateway) for gateway in layout.gateways()},
    }


def _refuse_newer_formats(layout: Layout) -> None:
    """Reading is what refuses. The rest of the survey reads all other records."""
    for path in (path for pattern in _UNREAD for path in layout.root.glob(pattern)):
        with suppress(OSError):
            read_json(path)


def _stored_models(
    layout: Layout, running: dict[str, Any], names: Sequence[str], whole: Sequence[str]
) -> dict[str, Any]:
    """By id, those from the hub that these services run: a rerun checks their fit without it."""
    services = running["services"]
    models = (services[name]["manifest"].get("model", {}) for name in names if name in services)
    items = {model["id"] for model in models if model.get("commit") and model["id"] in whole}
    return {item: describe_model(layout.stored("models", item)) for item in items}


def _own_ports(running: dict[str, Any]) -> set[int]:
    return {
        port
        for service in running["services"].values()
        for port, replica in zip(service["manifest"].get("ports", ()), service["replicas"])
        if replica["answers"]
    }


def list_files(path: Path) -> dict[str, tuple[int, int]] | None:
    """Size and time of each file below `path`, or of `path` itself under the name "" alone."""
    if not os.path.exists(path):
        return None
    if not path.is_dir():
        return {"": _size_and_time(path)}
    return {name: _size_and_time(file) for name, file in walk(path) if file.is_file()}


def _size_and_time(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, int(status.st_mtime)


def _machine() -> dict[str, Any]:
    system = os.uname()
    glibc = None
    with suppress(ValueError, OSError):
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").removeprefix("glibc ") or None
    return {
        "hostname": system.nodename,
        "os": _field("/etc/os-release", r'^PRETTY_NAME="?([^"\n]*)'),
        "kernel": system.release,
        "arch": system.machine,
        "glibc": glibc,
        "python": "{}.{}.{}".format(*sys.version_info),
        "cpu": _field("/proc/cpuinfo", r"^model name\s*: (.*)"),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


def _field(path: str, pattern: str) -> str | None:
    match = re.search(pattern, read_text(Path(path)), re.MULTILINE)
    return match[1] if match else None


def _service(service: ServiceFolder, supervised_replicas: int) -> dict[str, Any]:
    state, manifest = service.state(), service.manifest()
    replicas, is_watched = [], watchdog.is_watched(service)
    for replica in service.replicas() or range(supervised_replicas):
        process = process_state(service, replica)
        # A worker has no API. Its head answers for it.
        answers = process.running and is_worker(manifest)
        replicas.append({**asdict(process), "answers": answers, "uptime": uptime(process.pid)})
        if is_watched:
            stored = watchdog.read_verdict(service, replica)
            replicas[-1]["watchdog"] = watchdog.present_verdict(stored) or None
    pids = [replica["pid"] for replica in replicas if replica["pid"]]
    passed = latest_proof(service, link_name(service.current))
    files = (path for path in service.current.rglob("*") if path.is_file())
    digests = {str(file.relative_to(service.current)): damage.file_digest(file) for file in files}
    unit_digest = damage.file_digest(service.unit_file)
    return {
        "fleet": state.get("fleet"),
        "current": link_name(service.current),
        "previous": link_name(service.previous),
        "manifest": manifest,
        "damage": damage.service_damage(service, was_started=bool(replicas)),
        "proof_damage": damage.proof_damage(service),
        "held_ports": held_ports(service, pids) if pids and not manifest else [],
        "digests": digests,
        "release_damage": damage.release_damage(service, service.current, digests),
        "unit_digest": unit_digest,
        "secrets_digest": damage.file_digest(service.secrets_file),
        "written": read_json(service.current / MARKER),
        "unit_is_own": unit_digest == damage.file_digest(service.current / "unit.service"),
        "launch": mask_secrets(service, read_text(service.current / "launch-0.sh")),
        "secrets": {name: digest_of(value) for name, value in service.secrets().items()},
        "started": state.get("started"),
        "gateway_addresses": read_text(service.gateway_file).split(),
        "ended": read_json(service.checkpoint(ENDED)).get("ended"),
        "before": show_checkpoint(service, OPEN),
        "last": show_checkpoint(service, LAST),
        "older": [
            *filter(None, (show_checkpoint(service, w) for w in service.older_checkpoints()))
        ],
        "revision": state.get("revision"),
        "passed": service.read_proof(passed) or None,
        "replicas": replicas,
        "proof": service.current_proof() or None,
        "pin": state.get("pin"),
        "previous_pin": state.get("previous_pin"),
        "paused_by": state.get("paused_by"),
        "watchdog": watchdog.read_settings(service),
        "has_enabled_file": service.enabled_file.exists(),
        "exposed": is_exposed(service, [i for i, seen in enumerate(replicas) if seen["running"]]),
    }
