"""Writes the folder of `inferfleet init`."""

import json
import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.init.example_fleets import recipe_text
from inferfleet.cli.init.json_schema import json_schema
from inferfleet.cli.options import warn
from inferfleet.cli.surveys import login_of, named_hosts, survey_new_hosts
from inferfleet.cli.validation import load_offline
from inferfleet.errors import Failure
from inferfleet.fleet import LOCAL
from inferfleet.fleet.load import DEFAULT_FLEET, LAB_FLEET
from inferfleet.plan.first_fleet import Found, adapted, identify, named, usual_recipe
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
        ssh = login_of(ssh)
        found = _survey(named_hosts(patterns), ssh, asks_sudo)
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


def _survey(hosts: list[str], ssh: Mapping[str, Any], asks_sudo: bool) -> dict[str, Found]:
    answers = survey_new_hosts(hosts, ssh, asks_sudo)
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
