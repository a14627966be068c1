"""Surveys hosts for a command, in a process of its own, which pyinfra can patch."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferfleet.cli.playbooks import pyinfra_argv, pyinfra_env
from inferfleet.errors import Failure
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.plan.first_fleet import CARD_KINDS
from inferfleet.plan.host.survey import Survey
from inferfleet.probe.files import read_json


@dataclass(frozen=True)
class Answers:
    # For each host that has answered: its survey, then one for each kind that was asked about.
    surveys: dict[str, list[Survey]]
    # The end of the run's output, which says what kept the others from it.
    complaint: str
    # The servers that users have started on each, where those were asked for.
    servers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)


def ask_hosts(
    fleet: Path, kinds: Sequence[str] = (), asks_sudo: bool = False, with_servers: bool = False
) -> Answers:
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "surveys.json")
        settings = {"INFERFLEET_SURVEYS": str(reply), "INFERFLEET_KINDS": json.dumps(kinds)}
        if with_servers:
            settings["INFERFLEET_SERVERS"] = str(Path(folder, "servers.json"))
        argv = pyinfra_argv(Path(__file__).with_name("ask_hosts.py"), asks_sudo, quiet=True)
        env = pyinfra_env(FLEET=str(fleet), **settings)
        done = subprocess.run([*argv, "-y"], env=env, capture_output=True)
        replies, servers = read_json(reply), read_json(Path(folder, "servers.json"))
    ending = done.stderr.decode(errors="replace").strip().rpartition("\n\n")[2]
    surveys = {host: list(map(Survey.model_validate, some)) for host, some in replies.items()}
    return Answers(surveys, ending, servers)


def survey_new_hosts(
    hosts: list[str], ssh: Mapping[str, Any], asks_sudo: bool, with_servers: bool = False
) -> Answers:
    """Of hosts that no fleet file has yet. Raises Failure unless all answer."""
    # A fleet file must have a service, and this one is only asked about.
    idle = {"group": "new", "engine": "llamacpp", "model": "no/model"}
    fleet = {"groups": {"new": {"hosts": hosts, "ssh": ssh}}, "services": {"init": idle}}
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "hosts.yaml")).write_text(
            json.dumps(fleet, ensure_ascii=False), encoding="utf-8"
        )
        answers = ask_hosts(path, CARD_KINDS, asks_sudo, with_servers)
    if len(answers.surveys) < len(hosts) or (with_servers and len(answers.servers) < len(hosts)):
        cause = re.sub(rf"{re.escape(str(path))}:\d+: \S+ ", "", answers.complaint)
        raise Failure(f"{cause}\nNothing was written. Put that right, or name fewer hosts.")
    return answers


def login_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options --user, --key and --port, as a group's `ssh`."""
    ssh = {name: value for name, value in options.items() if value}
    return ssh | ({"key": _from_anywhere(ssh["key"])} if "key" in ssh else {})


def named_hosts(patterns: Sequence[str]) -> list[str]:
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
