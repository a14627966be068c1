"""Writes the folder of `inferfleet init`."""

import json
import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.init.example_fleets import recipe_text
from inferfleet.cli.init.json_schema import json_schema
from inferfleet.cli.options import warn
from inferfleet.cli.surveys import ask_hosts
from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.fleet.load import DEFAULT_FLEET, LAB_FLEET
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.plan.first_fleet import CARD_KINDS, Found, adapted, identify, named, usual_recipe
from inferfleet.resources import RESOURCES
from inferfleet.results.terminal.table import failure_lines

SCHEMA = "fleet.schema.json"


def write_lab(
    folder: Path, recipe: str | None, patterns: Sequence[str], ssh: dict[str, Any], asks_sudo: bool
) -> None:
    fleet = Path(LAB_FLEET if recipe or patterns else DEFAULT_FLEET)
    text = recipe_text(recipe or "local")
    if os.path.lexists(folder / fleet):
        raise Failure(f"{folder / fleet} is there already. Name a new folder, or move that file.")
    if patterns:
        if "key" in ssh:
            ssh["key"] = _from_anywhere(ssh["key"])
        found = _survey(_hosts(patterns), ssh, asks_sudo)
        text = adapted(text if recipe else recipe_text(usual_recipe(found)), found, ssh)
    text = named(text, folder.resolve().name, secrets.token_hex(3))
    playbooks = sorted((RESOURCES / "deploys").glob("*.py"))
    files = {
        "inventory.py": (RESOURCES / "inventory.py").read_text(encoding="utf-8"),
        **{f"deploys/{path.name}": path.read_text(encoding="utf-8") for path in playbooks},
        SCHEMA: json.dumps(json_schema(), indent=2) + "\n",
        ".gitignore": "/results/\n*.bundle/\n__pycache__/\n",
        str(fleet): f"# yaml-language-server: $schema=../{SCHEMA}\n{text}",
    }
    for name, content in files.items():
        _write(folder / name, content)
    _say_what_is_next(folder, fleet)


def _hosts(patterns: Sequence[str]) -> list[str]:
    # Commas and spaces part them, but for those inside a range.
    words = re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,\s])+", " ".join(patterns))
    try:
        return expand_hosts(words or [""])
    except ValueError as error:
        advice = str(error).replace("go under ssh", "go in --user and --port")
        raise Failure(f"--hosts: {advice}") from None


def _from_anywhere(key: str) -> str:
    """The fleet file's paths start at that file, and its other readers have other homes."""
    path, home = Path(os.path.abspath(os.path.expanduser(key))), Path.home()
    if not path.is_file():
        raise Failure(f"--key: {path} is not a file.")
    return f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path)


def _survey(hosts: list[str], ssh: Mapping[str, Any], asks_sudo: bool) -> dict[str, Found]:
    # A fleet file must have a service, and this one is only asked about.
    idle = {"group": "new", "engine": "llamacpp", "model": "no/model"}
    fleet = {"groups": {"new": {"hosts": hosts, "ssh": ssh}}, "services": {"init": idle}}
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "hosts.yaml")).write_text(
            json.dumps(fleet, ensure_ascii=False), encoding="utf-8"
        )
        answers = ask_hosts(path, CARD_KINDS, asks_sudo)
    if len(answers.surveys) < len(hosts):
        cause = re.sub(rf"{re.escape(str(path))}:\d+: \S+ ", "", answers.complaint)
        raise Failure(f"{cause}\nNothing was written. Put that right, or name fewer hosts.")
    found = {host: identify(answers.surveys[host][1:]) for host in hosts}
    click.echo("\n".join(failure_lines({host: str(one) for host, one in found.items()})))
    plain = [h for h in hosts if h != LOCAL and answers.surveys[h][0].supervisor != "systemd"]
    text = "no systemd or no root, so supervisord is used. If sudo asks, set ssh.sudo_password."
    for line in failure_lines(dict.fromkeys(plain, text)):
        warn(line)
    return found


def _write(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(path):
            path.write_text(content, encoding="utf-8")
        elif path.read_bytes() != content.encode():
            warn(f"{path} is there already, and stays as it is.")
    except OSError as error:
        raise Failure(f"cannot write {error.filename or path}: {error.strerror}.") from None


def _say_what_is_next(folder: Path, fleet: Path) -> None:
    click.echo(f"Wrote {folder / fleet}, with inventory.py and deploys/ to run it.")
    try:
        load_offline(str(folder / fleet))
    except Failure as failure:
        warn(f"the recipe needs a change for these hosts.\n{failure}")
    is_hidden = fleet != Path(DEFAULT_FLEET) and (folder / DEFAULT_FLEET).exists()
    steps = [] if folder.samefile(".") else [f"cd {shlex.quote(str(folder))}"]
    if is_hidden or os.environ.get("FLEET"):
        steps.append(f"export FLEET={fleet}")
    steps += ["inferfleet check", "inferfleet serve"]
    click.echo("\nMake it your own, and then:\n" + "\n".join(f"  {step}" for step in steps))
