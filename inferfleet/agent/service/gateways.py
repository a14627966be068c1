"""Runs a gateway: an HAProxy of its own, beside any that the site has."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferfleet.agent.host import system
from inferfleet.agent.service import keepalived
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import digest_of, read_text
from inferfleet.probe.layout import GatewayFolder, Layout
from inferfleet.probe.service.gateways import running_layout, servers, streams, tell, workers
from inferfleet.probe.service.supervisors import journal, unit_state

LOAD_SECONDS, QUIET_SECONDS = 20, 1


def set_gateway(
    layout: Layout,
    name: str,
    record: dict[str, Any],
    config: str,
    unit: str,
    layout_id: str,
    open_servers: list[str],
    key: str | None,
    pem: str | None,
    more_keys: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
) -> None:
    """Have it run `config`, and send requests to `open_servers` alone. No stream is cut.

    The files come first, so that a restart of HAProxy never lets in a host that is drained.
    `more_keys` and `files`, which go by path, are a shared gateway's.
    """
    gateway, files = layout.gateway(name), files or {}
    system.make_folder(gateway.path, 0o700)
    given = {digest_of(one): one for one in (key, *more_keys) if one}
    _write_keys(gateway, {**gateway.keys(), **given})
    if (lua := files.get(str(gateway.lua_file))) and lua != read_text(gateway.lua_file):
        system.write_file(gateway.lua_file, lua.encode())
    if pem:
        system.write_file(gateway.certificate(record["front"]["tls"]), pem.encode(), mode=0o600)
    before = read_text(gateway.config_file)
    _write_config(gateway, config, check=running_layout(gateway) != layout_id)
    if not gateway.record_file.exists():
        system.write_json(gateway.record_file, record)
    try:
        _load(gateway, unit, layout_id)
    except Failure:
        _fall_back(gateway, before)
        raise
    system.write_json(gateway.record_file, record)
    _open_only(gateway, open_servers)
    _forget_secrets(gateway, record)
    if not lua:
        system.delete(gateway.lua_file)
    keepalived.set_address(gateway, files)


def close_gateway(layout: Layout, name: str, seconds: float) -> None:
    """Stop listening, so that another gateway on its port gets all clients, and let streams end."""
    gateway = layout.gateway(name)
    keepalived.stop(gateway)
    tell(gateway, f"@1 add map {gateway.keys_file} closing yes")
    system.run("systemctl", "kill", "--kill-who=main", "--signal=USR1", gateway.unit, check=False)
    closing, busy = workers(gateway), time.monotonic()

    def is_over() -> bool:
        """An idle connection may bring one more request, but is not waited for."""
        nonlocal busy
        left = [worker for worker in workers(gateway) if worker in closing]
        if left and (streams(layout, name, "") or not servers(gateway, left[0])):
            busy = time.monotonic()
        return not left or time.monotonic() - busy > QUIET_SECONDS

    system.wait_for(is_over, seconds)


def stop_gateway(layout: Layout, name: str) -> None:
    gateway = layout.gateway(name)
    keepalived.stop(gateway)
    if gateway.unit_file.exists():
        _set_at_boot(gateway, "disable", "--now")
        system.run("systemctl", "reset-failed", gateway.unit, check=False)


def remove_gateway(layout: Layout, name: str) -> None:
    gateway = layout.gateway(name)
    stop_gateway(layout, name)
    system.delete(gateway.unit_file)
    system.delete(gateway.address_unit_file)
    system.run("systemctl", "daemon-reload")
    system.delete(gateway.path)


def _set_at_boot(gateway: GatewayFolder, *order: str) -> None:
    system.run("systemctl", *order, gateway.unit)
    system.flush(gateway.unit_file.with_name("multi-user.target.wants"))


def _write_keys(gateway: GatewayFolder, keys: dict[str, str]) -> None:
    if keys != gateway.keys() or not gateway.keys_file.exists():
        lines = "".join(f"{digest} {key}\n" for digest, key in keys.items())
        system.write_file(gateway.keys_file, lines.encode(), mode=0o600)


def _write_config(gateway: GatewayFolder, config: str, check: bool) -> None:
    draft = Path(f"{gateway.config_file}.draft")
    system.write_file(draft, config.encode(), mode=0o600)
    try:
        if check:
            _check(draft)
        system.rename(draft, gateway.config_file)
    finally:
        system.delete(draft)


def _check(config: Path) -> None:
    try:
        system.run("haproxy", "-c", "-f", str(config))
    except Failure as failure:
        # The newest keyword that it has, among the dozen that an old release complains of.
        if "idle-close-on-response" in str(failure):
            raise Failure("its HAProxy is too old. Install a late 2.4, or 2.6 or newer.") from None
        if "lua-load" in str(failure) or "prometheus-exporter" in str(failure):
            raise Failure(
                f"a shared gateway needs HAProxy with Lua and the Prometheus exporter. {failure}"
            ) from None
        raise


def _load(gateway: GatewayFolder, unit: str, layout_id: str) -> None:
    if read_text(gateway.unit_file) != unit:
        system.write_file(gateway.unit_file, unit.encode())
        system.run("systemctl", "daemon-reload")
    state = unit_state(gateway.unit)
    if not state.enabled:
        _set_at_boot(gateway, "enable")
    if running_layout(gateway) == layout_id:
        return
    system.run("systemctl", "reload" if state.running else "restart", gateway.unit, check=False)
    if not system.wait_for(lambda: running_layout(gateway) == layout_id, LOAD_SECONDS):
        lines = journal(gateway.unit, "--lines=200").splitlines()
        said = [line for line in lines if "ALERT" in line][-3:] or lines[-3:]
        raise Failure("\n  | ".join(["HAProxy does not load its configuration.", *said]))


def _fall_back(gateway: GatewayFolder, config: str) -> None:
    """The old worker is still serving, and the next start must find what it runs."""
    with suppress(Failure):
        if config:
            _write_config(gateway, config, check=False)
        else:
            _set_at_boot(gateway, "disable", "--now")


def _open_only(gateway: GatewayFolder, wanted: list[str]) -> None:
    """In the present worker. Older ones take no orders, so a drain waits for them to end."""
    for worker in workers(gateway)[:1]:
        rows = servers(gateway, worker).items()
        closed = {server: row["status"].startswith("MAINT") for server, row in rows}
        # Opening first, so that there is never a moment with nowhere to go.
        for server in sorted(closed, key=lambda server: server not in wanted):
            if closed[server] == (server in wanted):
                state = "ready" if server in wanted else "maint"
                if server in wanted:
                    # It has just passed, and HAProxy may not have asked its watchdog since.
                    tell(gateway, f"@!{worker} set server {server} agent up")
                tell(gateway, f"@!{worker} set server {server} state {state}")
    now = (row for worker in workers(gateway)[:1] for row in servers(gateway, worker).items())
    if {server for server, row in now if not row["status"].startswith("MAINT")} != {*wanted}:
        raise Failure("HAProxy does not take its orders. See its journal.")


def _forget_secrets(gateway: GatewayFolder, record: dict[str, Any]) -> None:
    used = {*record["keys"], *(member["key"] for member in record["members"].values())}
    _write_keys(gateway, {digest: key for digest, key in gateway.keys().items() if digest in used})
    for path in gateway.path.glob("tls-*.pem"):
        if path != gateway.certificate(record["front"]["tls"]):
            system.delete(path)
