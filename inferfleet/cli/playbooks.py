"""Commands that are a playbook: each becomes `pyinfra inventory.py deploys/NAME.py`."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.options import (
    PATH,
    ask_sudo_option,
    choosing_hosts,
    examples,
    json_option,
)
from inferfleet.cli.own_playbooks import chosen_playbook, content_of
from inferfleet.errors import Failure
from inferfleet.resources import RESOURCES

# Each with its summary, and the options of an example.
_PLAYBOOKS = {
    "serve": ("Install, start, check, warm up and measure the services.", "--dry"),
    "check": ("Report every problem, with its fix. Exits with 1 on an error.", "--json"),
    "drivers": ("Install, hold and load the drivers, and nothing else.", "--limit node01"),
    "bench": ("Measure what is running, and write a report.", "-y --json"),
    "eval": (
        "Put the checks, questions and lm-eval's tasks to what is running.",
        "-y --tasks gsm8k",
    ),
    "tune": ("Try settings on many hosts at once, and print the best.", "--limit 'spare*'"),
    "collect": ("Fetch the logs and the latest results, also after a failure.", "--limit node02"),
    "batch": ("Run prompts through the engine's offline API.", "--dry"),
    "status": (
        "Show what each replica runs and answers. Exits with 1 on a fault, 3 on drift.",
        "--targets /etc/prometheus/llm.json",
    ),
    "history": ("Show who has deployed what on each host.", "--limit node01 --json"),
    "usage": ("Sum the shared gateways' requests by team and model.", "--since 7d --json"),
    "restart": ("Restart the current releases, in waves.", "-y --limit node02"),
    "rollback": ("Undo the newest rollout, in waves.", "--to 3f9c2a71b0 --dry"),
    "drain": (
        "Take hosts out of service, until undrain. serve passes them over.",
        "--limit node02 --reason 'new GPU'",
    ),
    "undrain": ("Bring drained hosts to the fleet's release, through the gates.", "--limit node02"),
    "stop": (
        "Drain and stop the services, and keep them stopped after a reboot.",
        "-y --exclude node01",
    ),
    "remove": ("Drain and stop the services, and delete all that was installed.", "--limit node03"),
}
# These change nothing. Each has the name by which --data chooses the form of its report.
_REPORTS = {"check": "problems", "status": "status", "history": "history", "usage": "usage"}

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
    if b"pyinfra" not in content_of(Path("config.py")):
        options.append(f"--config={os.devnull}")
    module = "inferfleet.steps.hooks.quiet" if quiet else "pyinfra"
    return [sys.executable, "-P", "-m", module, *files, *options]


def pyinfra_env(**settings: str) -> dict[str, str]:
    """pyinfra would put the packages of whichever environment is active before our own."""
    return {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"} | settings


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


def _data_options(name: str) -> Iterator[Callable[[click.Command], click.Command]]:
    """Those of a command that reach its playbook through --data."""
    if name not in ("drivers", "usage"):
        text = "Only this service. May be repeated."
        yield click.option("-s", "--service", multiple=True, metavar="NAME", help=text)
    if name not in (*_REPORTS, "collect"):
        text = "With --dry, exit with 3 if there is something to do."
        yield click.option("--exit-code", is_flag=True, help=text)
        yield click.option("-m", "--message", metavar="TEXT", help="Why, for the history.")
    if name == "check":
        text = "Also time an all-reduce between the hosts of each replica."
        yield click.option("--all-reduce", is_flag=True, help=text)
    if name == "usage":
        text = "A span such as 7d, or a time such as 2026-12-01.  [default: 24h]"
        yield click.option("--since", metavar="WHEN", help=text)
    if name == "eval":
        text = "lm-eval's tasks, with commas between them, in place of quality.tasks."
        yield click.option("--tasks", metavar="NAMES", help=text)
        text = "Only so many examples of each task."
        yield click.option("--examples", type=click.IntRange(1), metavar="COUNT", help=text)
    if name == "drain":
        yield click.option("--reason", metavar="TEXT", required=True, help="Why, for status.")
    if name == "rollback":
        yield click.option("--to", metavar="RELEASE", help="Go back to this kept release.")
    if name in ("restart", "drain", "stop", "remove"):
        text = "Cut the requests that are running."
        yield click.option("--now", is_flag=True, help=text)
    if name in ("stop", "remove"):
        text = "For a host that has left the fleet file: the group whose login it has."
        yield click.option("--group", metavar="NAME", help=text)
    if name == "status":
        text = "Also write Prometheus scrape targets to FILE."
        yield click.option("--targets", type=PATH, metavar="FILE", help=text)
        text = "Show a live table of states and load, until Ctrl-C."
        yield click.option("-w", "--watch", is_flag=True, help=text)
        text = "How long to wait for answers.  [default: 60, or 1 for each host if that is more]"
        yield click.option(
            "--timeout", type=click.IntRange(1, 86_400), metavar="SECONDS", help=text
        )


def _command(name: str, summary: str, example: str) -> click.Command:
    epilog = examples(f"{name} fleet.yaml", f"{name} fleet.yaml {example}")
    # A host comes back through the gates of serve.
    runs = "serve" if name == "undrain" else name

    @click.command(name, help=summary, epilog=epilog)
    @click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
    @click.option("--dry", is_flag=True, help="Say what would change, and change nothing.")
    @choosing_hosts
    @click.option("--playbook", "given", type=PATH, metavar="FILE", help=f"Run your own {runs}.py.")
    @click.option(
        "--builtin", is_flag=True, help=f"Run inferfleet's {runs}.py, not your edited one."
    )
    @ask_sudo_option
    @json_option
    @_verbose_option
    def playbook(
        yes: bool, dry: bool, as_json: bool, given: str | None, builtin: bool, **rest: Any
    ) -> None:
        where = {
            key: rest.pop(key) for key in ("fleet", "limit", "exclude", "asks_sudo", "verbosity")
        }
        data = {_REPORTS.get(name, "summary"): "json" if as_json else "table", **rest}
        if rest.get("watch") and (as_json or rest["targets"]):
            raise click.UsageError("--watch only shows a table. Leave out --json and --targets.")
        path = chosen_playbook(runs, given, builtin, where["fleet"])
        if name == "undrain":
            data["playbook"], path = path, RESOURCES / "deploys/undrain.py"
        data["service"] = ",".join(rest["service"]) if rest.get("service") else None
        given_data = (pair for pair in data.items() if pair[1] not in (None, False))
        options = [f"--data={key}={value}" for key, value in given_data]
        if dry:
            options.append("--dry")
        # --dry asks nothing, and with -y pyinfra would not work out which steps are due.
        if name in _REPORTS or (not dry and (yes or name == "collect")):
            options.append("-y")
        _become_pyinfra(path, options, **where)

    for option in _data_options(name):
        option(playbook)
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
