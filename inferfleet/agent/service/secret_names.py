"""Which secrets a release needs, so that an earlier one never starts without its API key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferfleet.probe.errors import Failure
from inferfleet.probe.files import read_manifest, read_text
from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.service.checkpoints import read_checkpoint, release_folder

# In a service's state, and so in its checkpoints: the secrets that the release was deployed with.
NAMES = "secret_names"


def names_now(service: ServiceFolder) -> list[str] | None:
    return _recorded(service.current, service.state(), service.secrets())


def names_at(service: ServiceFolder, which: str) -> list[str] | None:
    """None where that cannot be told any more."""
    record = read_checkpoint(service, which)
    # The copy is of the current release's secrets, and the checkpoint may lead to the previous.
    copy = service.saved_secrets(which) if record["release"] == record["current"] else {}
    return _recorded(release_folder(service, which), record["state"], copy)


def names_in(release: Path, secrets: Iterable[str] = ()) -> list[str] | None:
    """For a release with no record. The stock script lists them, and a user's own may not."""
    script = read_text(release / "launch-0.sh")
    if listed := re.search(r"(?m)^# Sets ([\w, ]+)\.\n\. ", script):
        return listed[1].split(", ")
    return (sorted(secrets) or None) if "secrets.env" in script else []


def secrets_for(service: ServiceFolder, which: str, old_secrets: bool) -> dict[str, str]:
    """What the checkpoint's release starts with: the saved values, or the present ones."""
    present = service.secrets()
    if key := present.get(_key_variable(service.current)):
        # Each engine has its own name for it.
        present[_key_variable(release_folder(service, which))] = key
    secrets = service.saved_secrets(which) if old_secrets else present
    for name in names_at(service, which) or ():
        if name not in secrets and name not in present:
            release = read_checkpoint(service, which)["release"]
            raise Failure(f"release {release} reads the secret {name}, which is gone.")
        secrets[name] = secrets.get(name) or present.get(name, "")
    return secrets


def require_secrets(layout: Layout, name: str) -> None:
    """Fail unless the current release would start with all of its secrets."""
    service = layout.service(name)
    if lost := sorted({*(names_now(service) or ())} - {*service.secrets()}):
        raise Failure(f"the secret {lost[0]} is gone from {service.secrets_file}. Run serve.")


def drops_key(service: ServiceFolder, release: Path, names: list[str] | None) -> bool:
    """Whether the service has a key, and `release`, with those secrets, is not known to."""
    held, variable = {*service.secrets(), *(names_now(service) or ())}, _key_variable(release)
    # Where a damaged release does not say which secret is the key, any may be.
    own = _key_variable(service.current)
    return (own in held if own else bool(held)) and variable not in (names or ())


def _key_variable(release: Path) -> str:
    return read_manifest(release).get("key_variable", "")


def _recorded(release: Path, state: Mapping[str, Any], secrets: Iterable[str]) -> list[str] | None:
    return names_in(release, secrets) if state.get(NAMES) is None else list(state[NAMES])
