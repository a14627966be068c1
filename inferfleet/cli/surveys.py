"""Surveys hosts for `init` and `lock`, in a process of its own, which pyinfra can patch."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from inferfleet.cli.playbooks import pyinfra_argv, pyinfra_env
from inferfleet.plan.host.survey import Survey
from inferfleet.probe.files import read_json


@dataclass(frozen=True)
class Answers:
    # For each host that has answered: its survey, then one for each kind that was asked about.
    surveys: dict[str, list[Survey]]
    # The end of the run's output, which says what kept the others from it.
    complaint: str


def ask_hosts(fleet: Path, kinds: Sequence[str] = (), asks_sudo: bool = False) -> Answers:
    with tempfile.TemporaryDirectory() as folder:
        reply = Path(folder, "surveys.json")
        settings = {"INFERFLEET_SURVEYS": str(reply), "INFERFLEET_KINDS": json.dumps(kinds)}
        argv = pyinfra_argv(Path(__file__).with_name("ask_hosts.py"), asks_sudo, quiet=True)
        env = pyinfra_env(FLEET=str(fleet), **settings)
        done = subprocess.run([*argv, "-y"], env=env, capture_output=True)
        replies = read_json(reply)
    ending = done.stderr.decode(errors="replace").strip().rpartition("\n\n")[2]
    surveys = {host: list(map(Survey.model_validate, some)) for host, some in replies.items()}
    return Answers(surveys, ending)
