"""Commands that are a playbook: each becomes `pyinfra inventory.py deploys/NAME.py`."""

import os
import sys
from pathlib import Path

import click

from inferfleet.resources import RESOURCES

_PLAYBOOKS = {
    "serve": "Install, start, check, warm up and measure the fleet's services.",
    "check": "Report every problem on every host, each with its fix. Exits with 1 on an error.",
    "drivers": "Install, hold and load the accelerators' drivers, and nothing else.",
    "batch": "Run prompts through the engine's offline API, and fetch the outputs.",
    "status": "Show what each host runs. Exits with 1 unless all of it is serving.",
    "stop": "Stop serving, across reboots too.",
    "remove": "Take away all that was installed.",
}
_READ_ONLY = {"check", "status"}


def pyinfra_argv(playbook: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "pyinfra", str(RESOURCES / "inventory.py"), str(playbook)]


def _command(name: str, summary: str) -> click.Command:
    @click.command(name, help=summary)
    @click.argument("fleet", required=False)
    @click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
    @click.option("--dry", is_flag=True, help="Say what would change, and change nothing.")
    @click.option("--limit", multiple=True, metavar="HOSTS", help="Only this host, glob or group.")
    @click.option("--exclude", multiple=True, metavar="HOSTS", help="All hosts but these.")
    @click.option("-v", "verbosity", count=True, help="More detail; up to -vvv.")
    def playbook(
        fleet: str | None,
        yes: bool,
        dry: bool,
        limit: tuple[str, ...],
        exclude: tuple[str, ...],
        verbosity: int,
        as_json: bool = False,
    ) -> None:
        options = ["-y"] * (yes or name in _READ_ONLY) + ["--dry"] * dry + ["-v"] * verbosity
        options += [f"--limit={hosts}" for hosts in limit]
        options += [f"--exclude={hosts}" for hosts in exclude]
        if name == "check":
            options.append(f"--data=problems={'json' if as_json else 'table'}")
        # A new process image, because pyinfra must patch the standard library before any import.
        argv = [*pyinfra_argv(RESOURCES / "deploys" / f"{name}.py"), *options]
        os.execve(sys.executable, argv, {**os.environ, **({"FLEET": fleet} if fleet else {})})

    if name == "check":
        click.option("--json", "as_json", is_flag=True, help="List the problems as JSON.")(playbook)
    return playbook


COMMANDS = [_command(name, summary) for name, summary in _PLAYBOOKS.items()]
