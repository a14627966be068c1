"""Commands that are a playbook: each becomes `pyinfra inventory.py deploys/NAME.py`."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.options import (
    PATH,
    ask_sudo_option,
    choosing_hosts,
    examples,
    json_option,
    warn,
)
from inferfleet.errors import Failure
from inferfleet.resources import RESOURCES

# Each with its summary, and the options of an example.
_PLAYBOOKS = {
    "serve": ("Install, start, check, warm up and measure the services.", "--dry"),
    "check": ("Report every problem, with its fix. Exits with 1 on an error.", "--json"),
    "drivers": ("Install, hold and load the drivers, and nothing else.", "--limit node01"),
    "bench": ("Measure what is running, and write a report.", "-y --json"),
    "tune": ("Try settings on many hosts at once, and print the best.", "--limit 'spare*'"),
    "collect": ("Fetch the logs and the latest results, also after a failure.", "--limit node02"),
    "batch": ("Run prompts through the engine's offline API.", "--dry"),
    "status": (
        "Show what each replica runs and answers. Exits with 1 on a fault, 3 on drift.",
        "--targets /etc/prometheus/llm.json",
    ),
    "history": ("Show who has deployed what on each host.", "--limit node01 --json"),
    "restart": ("Restart the current releases, in waves.", "-y --limit node02"),
    "rollback": ("Undo the newest rollout, in waves.", "--dry"),
    "stop": ("Stop the services, and keep them stopped after a reboot.", "-y --exclude node01"),
    "remove": ("Stop the services, and delete all that was installed.", "--limit node03"),
}
# These change nothing. Each has the name by which --data chooses the form of its report.
_REPORTS = {"check": "problems", "status": "status", "history": "history"}

Hosts = tuple[str, ...]

_verbose_option = click.option(
    "-v", "verbosity", count=True, help="Show pyinfra's output too. -vv and -vvv show more."
)


def pyinfra_argv(playbook: Path, asks_sudo: bool = False, quiet: bool = False) -> list[str]:
    if asks_sudo and not sys.stdin.isatty():
        raise Failure("There is no terminal to ask for the password on. Set ssh.sudo_password.")
    files = [str(RESOURCES / "inventory.py"), str(playbook)]
    options = ["--same-sudo-password"] if asks_sudo else []
    # pyinfra runs any config.py, which in a model's or a project's folder is another program's.
    if b"pyinfra" not in _content(Path("config.py")):
        options.append(f"--config={os.devnull}")
    module = "inferfleet.steps.hooks.quiet" if quiet else "pyinfra"
    return [sys.executable, "-P", "-m", module, *files, *options]


def pyinfra_env(**settings: str) -> dict[str, str]:
    """pyinfra would put the packages of whichever environment is active before our own."""
    return {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"} | settings


def _content(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _become_pyinfra(
    playbook: Path,
    options: list[str],
    fleet: str | None,
    limit: Hosts,
    exclude: Hosts,
    asks_sudo: bool,
    verbosity: int = 0,
) -> None:
    """A new process image, because pyinfra must patch the standard library before any import."""
    options += [f"--limit={hosts}" for hosts in limit] + [f"--exclude={hosts}" for hosts in exclude]
    options += ["-v"] * verbosity
    env = pyinfra_env(FLEET=fleet) if fleet else pyinfra_env()
    os.execve(sys.executable, [*pyinfra_argv(playbook, asks_sudo, not verbosity), *options], env)


def _warn_of_an_edited_copy(playbook: Path) -> None:
    """Someone who has added a gate to theirs must not think that it runs."""
    copy = Path("deploys", playbook.name)
    text = _content(copy)
    if b"inferfleet" in text and text.split() != playbook.read_bytes().split():
        message = f"this runs inferfleet's own playbook, and {copy} differs from it."
        warn(f"{message} To run that: pyinfra inventory.py {copy}")


def _command(name: str, summary: str, example: str) -> click.Command:
    epilog = examples(f"{name} fleet.yaml", f"{name} fleet.yaml {example}")

    @click.command(name, help=summary, epilog=epilog)
    @click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
    @click.option("--dry", is_flag=True, help="Say what would change, and change nothing.")
    @choosing_hosts
    @ask_sudo_option
    @json_option
    @_verbose_option
    def playbook(
        yes: bool, dry: bool, as_json: bool, targets: str = "", timeout: int = 0, **where: Any
    ) -> None:
        options = [f"--data={_REPORTS.get(name, 'summary')}={'json' if as_json else 'table'}"]
        if dry:
            options.append("--dry")
        # --dry asks nothing, and with -y pyinfra would not work out which steps are due.
        if name in _REPORTS or (not dry and (yes or name == "collect")):
            options.append("-y")
        options += [f"--data=targets={targets}"] if targets else []
        options += [f"--data=timeout={timeout}"] if timeout else []
        _warn_of_an_edited_copy(path := RESOURCES / "deploys" / f"{name}.py")
        _become_pyinfra(path, options, **where)

    if name == "status":
        text = "Also write Prometheus scrape targets to FILE."
        click.option("--targets", type=PATH, metavar="FILE", help=text)(playbook)
        text = "How long to wait for answers.  [default: 60, or 1 for each host if that is more]"
        seconds = click.IntRange(1, 86_400)
        click.option("--timeout", type=seconds, metavar="SECONDS", help=text)(playbook)
    return playbook


@click.command(epilog=examples("logs fleet.yaml", "logs --limit node02 -n 200 --no-follow"))
@click.option(
    "-s", "--service", "services", multiple=True, metavar="NAME", help="Only this service."
)
@click.option(
    "-n",
    "--lines",
    "backlog",
    type=click.IntRange(0, 100_000),
    default=20,
    show_default=True,
    help="How many earlier lines to show for each replica.",
)
@click.option("-f", "--follow/--no-follow", default=True, help="Follow until Ctrl-C (the default).")
@choosing_hosts
@ask_sudo_option
@_verbose_option
def logs(services: tuple[str, ...], backlog: int, follow: bool, **where: Any) -> None:
    """Follow the engines' logs across hosts."""
    settings = {"services": services, "backlog": backlog, "follow": follow}
    os.environ["INFERFLEET_LOGS"] = json.dumps(settings)
    _become_pyinfra(Path(__file__).with_name("follow_logs.py"), ["-y"], **where)


COMMANDS = [*(_command(name, *texts) for name, texts in _PLAYBOOKS.items()), logs]
