"""A `docker run` or `podman run` line."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from inferfleet.fleet.parsing.volumes import Volume
from inferfleet.plan.importers.commands import Command, Notes, path_from, unknown, unknowns

_SHORT = {"e": "env", "p": "publish", "v": "volume", "w": "workdir"}
_SWITCHES = """
detach init interactive no-healthcheck oom-kill-disable privileged publish-all quiet read-only
replace rm sig-proxy tty
"""
# inferfleet runs every container in its own way, which does what these are given for.
_COVERED = "detach interactive ipc replace restart rm runtime shm-size tty"
# What the vendors' images start, where a command does not say.
_ENTRY_POINTS = {
    r"vllm-(openai|cpu)": ("vllm", "serve"),
    r"text-generation-inference|tgi-gaudi": ("text-generation-launcher",),
    r"llama\.cpp:server": ("llama-server",),
}


@dataclass
class Container:
    image: str = ""
    name: str = ""
    volumes: list[Volume] = field(default_factory=list)
    # Each port in the container, with its address and port on the host.
    ports: dict[str, tuple[str, str]] = field(default_factory=dict)
    cards: str = ""
    shares_network: bool = False

    def on_host(self, path: str) -> str:
        for volume in sorted(self.volumes, key=lambda one: -len(one.target)):
            if volume.holds(path):
                return str(volume.source / PurePosixPath(path).relative_to(volume.target))
        return path


def is_container(argv: Sequence[str]) -> bool:
    is_engine = posixpath.basename(argv[0]) in ("docker", "podman", "nerdctl")
    return is_engine and "run" in argv[1:3]


def inside(command: Command, given: Mapping[str, str], notes: Notes) -> tuple[Container, Command]:
    """The container, and the command that starts in it."""
    words = list(command.argv[command.argv.index("run") + 1 :])
    container, env, entry, folder = Container(), {}, None, unknown("WORKDIR")
    for option, value in _options(words):
        if option == "env":
            name, equals, text = value.partition("=")
            env[name] = text if equals else {**given, **command.env}.get(name, unknown(name))
        elif option in ("volume", "mount"):
            container.volumes += _volume(option, value, command, notes)
        elif option == "publish":
            container.ports |= _published(value)
        elif option in ("net", "network"):
            container.shares_network = value == "host"
        elif option == "device" and (card := re.fullmatch(r"nvidia\.com/gpu=(.+)", value)):
            container.cards = f"{container.cards},{card[1]}".lstrip(",")
        elif option == "gpus":
            container.cards = value.strip("\"'").partition("device=")[2]
        elif option == "entrypoint":
            entry = [value] * bool(value)
        elif option == "workdir":
            folder = value
        elif option == "name":
            container.name = value
        elif option == "env-file":
            notes.add(command.place, "the file of variables is not read. Add them to env.")
        elif option not in _COVERED.split():
            notes.add(command.place, f"the container's --{option} is not carried over.")
    container.image = words.pop(0) if words else ""
    if entry is None:
        usual = (argv for name, argv in _ENTRY_POINTS.items() if re.search(name, container.image))
        entry = list(next(usual, ()))
    if not entry and (unknowns(container.image) or not words or words[0].startswith("-")):
        entry = [container.image if unknowns(container.image) else f"the image {container.image}"]
    folder = given.get("WORKDIR", folder)
    return container, replace(command, argv=(*entry, *words), env=env, folder=folder)


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    """Takes them from `words`, which then begin with the image."""
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            has_value = equals or name in _SWITCHES.split() or not words
            yield name, value if has_value else words.pop(0)
        elif letters := word[1:].lstrip("ditPq"):
            value = letters[1:].removeprefix("=") or "".join(words[:1])
            del words[: not letters[1:]]
            yield _SHORT.get(letters[0], letters[0]), value


def _published(value: str) -> dict[str, tuple[str, str]]:
    *address, outer, inner = ["", *value.removesuffix("/tcp").split(":")]
    bind, ports = ":".join(address).strip(":[]") or "0.0.0.0", {inner: outer or inner}
    if ends := re.fullmatch(r"(\d{1,5})-\d+ (\d{1,5})-(\d{1,5})", f"{outer} {inner}"):
        shift, first, last = int(ends[1]) - int(ends[2]), int(ends[2]), int(ends[3])
        ports = {str(port): str(port + shift) for port in range(first, last + 1)}
    return {inner: (bind, outer) for inner, outer in ports.items()}


def _volume(option: str, value: str, command: Command, notes: Notes) -> list[Volume]:
    source, target, mode = [*value.split(":"), "", ""][:3]
    if option == "mount":
        keys = dict(pair.partition("=")[::2] for pair in value.split(","))
        source = keys.get("source") or keys.get("src", "")
        target = keys.get("target") or keys.get("dst") or keys.get("destination", "")
        mode = "ro" if {"ro", "readonly"} & set(keys) else ""
    if source.startswith("~"):
        source = command.env.get("HOME", unknown("HOME")) + source[1:]
    if not target or not (source.startswith(("/", ".")) or unknowns(source)):
        notes.add(command.place, f"the volume {value} is no path of the host, and is left out.")
        return []
    if source.startswith("."):
        source = path_from(command.folder, source)
    return [Volume(source, posixpath.normpath(target), "ro" if "ro" in mode.split(",") else "rw")]
