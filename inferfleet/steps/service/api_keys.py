"""The gate `api_key`: a server that was given a key must turn away whoever has none."""

import ipaddress
from collections.abc import Sequence
from typing import Any

from inferfleet.probe.jobs import tasks
from inferfleet.probe.records import Manifest
from inferfleet.steps.context.gate_failure import GateFailure, gate
from inferfleet.steps.context.jobs import Jobs


def check_api_key(jobs: Jobs, dialect: dict[str, Any], manifest: Manifest) -> None:
    with gate("api_key"):
        are_open = jobs.remote(tasks.try_without_key, "asking")(dialect)
    if warning := key_warning(manifest, are_open):
        jobs.plan.warn(f"{jobs.name}: {warning}")


def key_warning(manifest: Manifest, are_open: Sequence[bool]) -> str | None:
    """Raises if the network can reach an open replica. `are_open` is try_without_key's result."""
    if not any(are_open):
        return None
    who = f"replica {are_open.index(True)}" if len(are_open) > 1 else "it"
    fault = f"{who} answers a request without the api_key"
    advice = f"Make the server require the key in ${manifest['key_variable']}"
    if ipaddress.ip_address(manifest["bind"]).is_loopback:
        return f"{fault}, so any user of its host can use the model. {advice}."
    if manifest.get("gateway") and manifest.get("closed_ports"):
        return f"{fault}. Its gateway requires the key, but users of its host need none. {advice}."
    raise GateFailure(
        "api_key",
        f"{fault}, and listens on {manifest['bind']}, so anyone on the network could use the "
        f"model. {advice}, or put a gateway in front.",
    )
