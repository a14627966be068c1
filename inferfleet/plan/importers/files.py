"""The commands in a file, whether it is a script, a pasted command, a Compose file or a unit."""

import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.document import read_document, read_file
from inferfleet.fleet.schema.values import one_or_many
from inferfleet.plan.importers.commands import Command, Notes, unknown
from inferfleet.plan.importers.shell.script import commands_of

MAX_BYTES = 256 * 1024

_FENCE = re.compile(r"\s*(```|~~~)")
# The first command has a prompt.
_PROMPTED = re.compile(r"(\A|(```|~~~).*\n)([ \t]*(#.*)?\n)*[ \t]*\$ ")
_TYPESET = re.compile(r"(?<!\S)[\u2013\u2014]-?\w|(?<![^\s=])[\u2018\u201c]")
_COMPOSE_VARIABLE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)(?:(:?[-?])([^}]*))?\}")
# The keys of a Compose service that are an option of `docker run`, and those that need no note.
_COMPOSE_OPTIONS = {
    **{"container_name": "--name", "env_file": "--env-file", "network_mode": "--network"},
    **{"ports": "--publish", "volumes": "--volume", "working_dir": "--workdir"},
    **{"runtime": "--runtime", "restart": "--restart", "ipc": "--ipc", "shm_size": "--shm-size"},
}
_COMPOSE_READ = ("image", "command", "entrypoint", "environment", "deploy", "gpus", "healthcheck")
_UNIT_READ = (
    *("Environment", "ExecStart", "WorkingDirectory", "Type", "Restart", "RestartSec"),
    *("StandardOutput", "StandardError", "SyslogIdentifier"),
)


def commands_in(path: Path, given: Mapping[str, str], notes: Notes) -> list[Command]:
    """`given` are the values of `--set`."""
    if not path.exists():
        raise Failure(f"{path}: there is no such file. Save the command in a file, and name that.")
    text = read_file(path, "launch file", MAX_BYTES)
    if re.search(r"(?m)^services:", text):
        return list(_compose(path, given))
    text = _as_typed(text, path, notes)
    if re.search(r"(?m)^\[Service\]", text):
        return list(_unit(text, path, given, notes))
    arguments = [given[name] for name in takewhile(given.__contains__, map(str, count(1)))]
    start = Command(tuple(arguments), str(path), folder=given.get("PWD", unknown("PWD")))
    return commands_of(text, start, given, notes, has_lines=True)


def _as_typed(text: str, path: Path, notes: Notes) -> str:
    """Without what a page or a terminal has added. Each line keeps its number."""
    lines = text.replace("\xa0", " ").split("\n")
    is_code = not any(map(_FENCE.match, lines))
    prompt = r"\s*[$>] " if _PROMPTED.search(text) else "$^"
    for index, line in enumerate(lines):
        is_code ^= (is_fence := bool(_FENCE.match(line)))
        line = re.sub(f"^{prompt}", "", line) if is_code and not is_fence else ""
        if _TYPESET.search(line) and not re.match(r"\s*(#|echo|printf|Description)", line):
            cause = "there is a typographic dash or quote here."
            raise Failure(f"{path}:{index + 1}: {cause} Type a plain one in its place.")
        lines[index] = re.sub(r"(?<=\s)\\\s+(#.*)?$", r"\\", line)
        if lines[index] != line:
            cause = "a shell would end the command here, as something follows the backslash."
            notes.add(f"{path}:{index + 1}", f"{cause} It is read as going on.")
    return "\n".join(lines)


def _compose(path: Path, given: Mapping[str, str]) -> Iterator[Command]:
    """Each service, as the `docker run` that does the same."""
    document = read_document(path, "Compose file")

    def fill(found: re.Match[str]) -> str:
        name, how = found[1] or found[2], found[3] or ""
        if how.endswith("-") and (name not in given or (how == ":-" and not given[name])):
            return found[4]
        return given.get(name, unknown(name)) if name else "$"

    services = document.data.get("services") if isinstance(document.data, dict) else None
    for name, service in services.items() if isinstance(services, dict) else ():
        keys = ("services", name)
        try:
            argv = [_COMPOSE_VARIABLE.sub(fill, word) for word in _docker_run(name, service)]
        except (ValueError, TypeError, AttributeError, KeyError):
            message = "this is no service with an image. Check it with docker compose config."
            raise Failure(document.message(keys, message)) from None
        folder = given.get("PWD", unknown("PWD"))
        yield Command(tuple(argv), f"{path}:{document.lines[keys]}", given, folder)


def _docker_run(name: str, service: Mapping[str, Any]) -> Iterator[str]:
    yield from ("docker", "run", f"--name={name}")
    for key in (key for key in service if key not in _COMPOSE_READ):
        for item in one_or_many(service[key]):
            if isinstance(item, dict) and key == "ports":
                item = f"{item.get('host_ip', '')}:{item['published']}:{item['target']}"
            elif isinstance(item, dict) and key == "volumes":
                mode = "ro" if item.get("read_only") in (True, "true") else "rw"
                item = f"{item.get('source', '')}:{item['target']}:{mode}"
            yield f"{_COMPOSE_OPTIONS.get(key, '--' + key.replace('_', '-'))}={item}"
    env = service.get("environment") or []
    if isinstance(env, dict):
        env = [name if value is None else f"{name}={value}" for name, value in env.items()]
    yield from (f"--env={pair}" for pair in env)
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {})
    for device in reserved.get("devices", []):
        yield (
            f"--gpus=device={','.join(device['device_ids'])}"
            if "device_ids" in device
            else "--gpus=all"
        )
    entry, command = (
        shlex.split(words) if isinstance(words, str) else list(map(str, words))
        for words in (service.get("entrypoint") or [], service.get("command") or [])
    )
    yield from (
        *(f"--entrypoint={word}" for word in entry[:1]),
        service["image"],
        *entry[1:],
        *command,
    )


def _unit(text: str, path: Path, given: Mapping[str, str], notes: Notes) -> Iterator[Command]:
    settings, env, folder = list(_service_section(text, path, given)), dict[str, str](), "/"
    for place, key, words in settings:
        if key == "Environment":
            env |= dict(word.partition("=")[::2] for word in words)
        elif key == "WorkingDirectory":
            folder = " ".join(words).lstrip("-")
        elif key not in _UNIT_READ:
            notes.add(place, f"{key} is not carried over.")

    def value(name: str) -> str:
        return given.get(name, env.get(name, unknown(name)))

    for place, key, words in settings:
        argv: list[str] = []
        for word in words if key == "ExecStart" else ():
            if re.fullmatch(r"\$\w+", word):
                argv += value(word[1:]).split()
            else:
                argv.append(
                    re.sub(r"\$\$|\$\{(\w+)\}", lambda at: value(at[1]) if at[1] else "$", word)
                )
        if argv:
            yield Command((argv[0].lstrip("-+!"), *argv[1:]), place, env, folder)


def _service_section(
    text: str, path: Path, given: Mapping[str, str]
) -> Iterator[tuple[str, str, list[str]]]:
    def specifier(found: re.Match[str]) -> str:
        name = {"h": "HOME", "i": "INSTANCE", "I": "INSTANCE"}.get(found[1], "")
        return "%" if found[1] == "%" else given.get(name, unknown(name))

    section = ""
    # A comment may stand between continued lines.
    text = re.sub(r"(?m)(?<=\\\n)(?:[ \t]*[#;].*\n)+", lambda at: "\\\n" * at[0].count("\n"), text)
    for found in re.finditer(r"(?m)^[ \t]*(?:\[(\w+)\]|(\w+) *=((?:.*\\\n)*.*))", text):
        section, place = found[1] or section, f"{path}:{text.count(chr(10), 0, found.start()) + 1}"
        if section == "Service" and found[2]:
            try:
                words = shlex.split(re.sub("%(.)", specifier, found[3].replace("\\\n", " ")))
            except ValueError:
                raise Failure(f"{place}: a quote is open here. Close it.") from None
            yield place, found[2], words
