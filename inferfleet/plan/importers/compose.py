"""Each service of a Compose file, as the `docker run` that does the same."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.document import read_document
from inferfleet.fleet.schema.values import one_or_many
from inferfleet.plan.importers.commands import Command, Notes, unknown
from inferfleet.plan.importers.shell.script import commands_of

# Any other key is the option of its own name, which gets a note.
_OPTIONS = {
    **{"container_name": "name", "network_mode": "network", "working_dir": "workdir"},
    **{"ports": "publish", "volumes": "volume"},
}
_APART = ("image", "command", "entrypoint", "environment", "deploy", "gpus", "healthcheck")


def compose_commands(path: Path, given: Mapping[str, str], notes: Notes) -> Iterator[Command]:
    document = read_document(path, "Compose file")
    services = document.data.get("services") if isinstance(document.data, dict) else None
    for name, service in services.items() if isinstance(services, dict) else ():
        keys = ("services", name)
        start = Command(
            (), f"{path}:{document.lines[keys]}", given, given.get("PWD", unknown("PWD"))
        )
        if isinstance(service, dict) and "image" not in service:
            notes.add(start.place, f"{name} has no image, and is not carried over.")
            continue
        try:
            argv = tuple(_docker_run(_interpolated(service, start, notes)))
        except (ValueError, TypeError, AttributeError, KeyError):
            message = "this is not a valid service. Check it with docker compose config."
            raise Failure(document.message(keys, message)) from None
        yield Command(argv, start.place, start.env, start.folder)


def _interpolated(value: Any, start: Command, notes: Notes) -> Any:
    """Compose fills in variables as a shell does between double quotes."""
    if isinstance(value, dict):
        return {key: _interpolated(item, start, notes) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolated(item, start, notes) for item in value]
    if not (isinstance(value, str) and "$" in value):
        return value
    quoted = re.sub(r'\$\$|[\\"`]|\$(?![\w{])', lambda found: f"\\{found[0][0]}", value)
    (command,) = commands_of(f'text "{quoted}"', start, {}, notes)
    return "".join(command.argv[1:])


def _docker_run(service: Mapping[str, Any]) -> Iterator[str]:
    yield from ("docker", "run")
    for key in (key for key in service if key not in _APART):
        for item in one_or_many(service[key]):
            if isinstance(item, dict) and key == "ports":
                item = f"{item.get('host_ip', '')}:{item.get('published', '')}:{item['target']}"
            elif isinstance(item, dict) and key == "volumes":
                mode = "ro" if item.get("read_only") in (True, "true") else "rw"
                item = f"{item.get('source', '')}:{item['target']}:{mode}"
            yield f"--{_OPTIONS.get(key, key.replace('_', '-'))}={item}"
    env = service.get("environment") or []
    if isinstance(env, dict):
        env = [name if value is None else f"{name}={value}" for name, value in env.items()]
    yield from (f"--env={pair}" for pair in env)
    yield from _resources(service)
    entry, command = (
        shlex.split(words) if isinstance(words, str) else list(map(str, words))
        for words in (service.get("entrypoint") or [], service.get("command") or [])
    )
    yield from (f"--entrypoint={word}" for word in entry[:1])
    yield from (str(service["image"]), *entry[1:], *command)


def _resources(service: Mapping[str, Any]) -> Iterator[str]:
    deploy = service.get("deploy") or {}
    resources = deploy.get("resources", {})
    unread = {*deploy, *resources} - {"resources", "reservations", "restart_policy"}
    yield from (f"--{key}=" for key in sorted(unread))
    devices = resources.get("reservations", {}).get("devices", [])
    for device in (*devices, *one_or_many(service.get("gpus", []))):
        if isinstance(device, dict) and "device_ids" in device:
            yield f"--gpus=device={','.join(device['device_ids'])}"
