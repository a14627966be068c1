"""Commands that are a playbook: each becomes `pyinfra inventory.py deploys/NAME.py`."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from inferfleet.resources import RESOURCES

_PLAYBOOKS = {
    "serve": "Install, start, check, warm up and measure the fleet's services.",
    "check": "Report every problem on every host, each with its fix. Exits with 1 on an error.",
    "drivers": "Install, hold and load the accelerators' drivers, and nothing else.",
    "bench": "Measure what is running, and write a report.",
    "tune": "Try settings on many hosts at once, and print the best.",
    "collect": "Fetch the logs and the latest results, also after a failure.",
    "batch": "Run prompts through the engine's offline API, and fetch the outputs.",
    "status": "Show what each replica runs and answers. Exits with 1 on a fault, 3 on drift.",
    "history": "Show who has deployed what on each host.",
    "restart": "Start the same releases again, in waves.",
    "rollback": "Undo the newest rollout, in waves.",
    "stop": "Stop serving, across reboots too.",
    "remove": "Take away all that was installed.",
}
# These change nothing. Each has the name by which --data chooses the form of its report.
_REPORTS = {"check": "problems", "status": "status", "history": "history"}

Hosts = tuple[str, ...]


def pyinfra_argv(playbook: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "pyinfra", str(RESOURCES / "inventory.py"), str(playbook)]


def _choosing_hosts(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--exclude", multiple=True, metavar="HOSTS", help="All hosts but these."),
        click.option(
            "--limit", multiple=True, metavar="HOSTS", help="Only this host, glob or group."
        ),
        click.argument("fleet", required=False),
    ):
        command = option(command)
    return command


def _become_pyinfra(
    playbook: Path, options: list[str], fleet: str | None, limit: Hosts, exclude: Hosts
) -> None:
    """A new process image, because pyinfra must patch the standard library before any import."""
    options += [f"--limit={hosts}" for hosts in limit] + [f"--exclude={hosts}" for hosts in exclude]
    env = {**os.environ, **({"FLEET": fleet} if fleet else {})}
    os.execve(sys.executable, [*pyinfra_argv(playbook), *options], env)


def _command(name: str, summary: str) -> click.Command:
    @click.command(name, help=summary)
    @click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
    @click.option("--dry", is_flag=True, help="Say what would change, and change nothing.")
    @_choosing_hosts
    @click.option("-v", "verbosity", count=True, help="More detail; up to -vvv.")
    def playbook(yes: bool, dry: bool, verbosity: int, as_json: bool = False, **where: Any) -> None:
        options = (
            ["-y"] * (yes or name in (*_REPORTS, "collect")) + ["--dry"] * dry + ["-v"] * verbosity
        )
        if name in _REPORTS:
            options.append(f"--data={_REPORTS[name]}={'json' if as_json else 'table'}")
        _become_pyinfra(RESOURCES / "deploys" / f"{name}.py", options, **where)

    if name in _REPORTS:
        click.option("--json", "as_json", is_flag=True, help="Report as JSON.")(playbook)
    return playbook


@click.command()
@click.option("-s", "--service", "services", multiple=True, metavar="NAME", help="Only this one.")
@click.option(
    "-n",
    "--lines",
    "backlog",
    type=click.IntRange(0, 100_000),
    default=20,
    show_default=True,
    help="How many earlier lines of each replica to begin with.",
)
@click.option("-f", "--follow/--no-follow", default=True, help="Go on until Ctrl-C (the default).")
@_choosing_hosts
def logs(services: tuple[str, ...], backlog: int, follow: bool, **where: Any) -> None:
    """Follow the engines' logs across hosts."""
    settings = {"services": services, "backlog": backlog, "follow": follow}
    os.environ["INFERFLEET_LOGS"] = json.dumps(settings)
    _become_pyinfra(Path(__file__).with_name("follow_logs.py"), ["-y"], **where)


COMMANDS = [*(_command(name, summary) for name, summary in _PLAYBOOKS.items()), logs]
