"""Records which fleet a service or a gateway belongs to. plan/host/ownership.py has the rule."""

from __future__ import annotations

from pathlib import Path

from inferfleet.agent.host.history import note
from inferfleet.agent.host.lock import OVERTAKEN
from inferfleet.agent.host.system import write_json
from inferfleet.probe.errors import Failure
from inferfleet.probe.files import link_name, read_json
from inferfleet.probe.layout import LAST, OPEN, Layout
from inferfleet.probe.service.checkpoints import RECORD


def require_owners(
    layout: Layout, fleet: str, services: dict[str, str | None], gateways: dict[str, str | None]
) -> None:
    """Fail if another fleet has taken one of these since the survey, which found these owners."""
    files = [(layout.service(name).state_file, owner) for name, owner in services.items()]
    files += [(layout.gateway(name).record_file, owner) for name, owner in gateways.items()]
    if any(read_json(file).get("fleet") not in (owner, fleet, None) for file, owner in files):
        raise Failure(OVERTAKEN)


def adopt(layout: Layout, fleet: str, services: list[str], gateways: list[str]) -> None:
    for name in gateways:
        _set_owner(layout.gateway(name).record_file, fleet)
    for service in map(layout.service, services):
        # A revert restores a checkpoint's state, and with that its owner.
        for file in (service.checkpoint(which) / RECORD for which in (OPEN, LAST)):
            if (record := read_json(file)).get("state"):
                write_json(file, {**record, "state": {**record["state"], "fleet": fleet}})
        # Last, so that a rerun does it all again if this is cut short.
        if former := _set_owner(service.state_file, fleet):
            detail = f"by fleet {fleet}, from {former}"
            note(layout, service.name, "adopted", link_name(service.current), detail)


def _set_owner(file: Path, fleet: str) -> str | None:
    """Returns the former owner, if that has changed."""
    record = read_json(file)
    if record.get("fleet", fleet) == fleet:
        return None
    write_json(file, {**record, "fleet": fleet})
    return str(record["fleet"])
