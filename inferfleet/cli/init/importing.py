"""The command `import`."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.options import PATH, ask_sudo_option, examples, login_options, warn
from inferfleet.errors import Failure
from inferfleet.results.control_codes import printable


def _pairs(context: click.Context, option: click.Parameter, typed: Sequence[str]) -> dict[str, str]:
    if not all(re.match(r"\w+=", pair) for pair in typed):
        raise click.BadParameter("write NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in typed)


@click.command(
    "import",
    epilog=examples(
        "import launch.sh --hosts 'gpu[01-04]' > fleet.yaml",
        "import launch.sh --set SCENARIO=server --accelerator gaudi > fleet.yaml",
        "import --running --hosts gpu01,gpu02 --user ops > fleet.yaml",
    ),
)
@click.argument("file", required=False, type=PATH)
@click.option("--running", is_flag=True, help="Read the servers that are up on the hosts.")
@click.option("--hosts", multiple=True, metavar="HOSTS", help="By default, this machine.")
@click.option(
    "--accelerator",
    type=click.Choice(["nvidia", "gaudi", "cpu"], case_sensitive=False),
    help="The hosts' kind of GPU, if the file does not show it.",
)
@click.option("--engine-version", metavar="VERSION", help="The release that the file starts.")
@click.option(
    "--set",
    "given",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_pairs,
    help="The value of one of the file's variables. May be repeated.",
)
@login_options
@ask_sudo_option
def import_(
    file: str | None,
    running: bool,
    hosts: tuple[str, ...],
    accelerator: str | None,
    engine_version: str | None,
    given: dict[str, str],
    asks_sudo: bool,
    **login: Any,
) -> None:
    """Print a fleet file for what you run today.

    FILE is a shell script, a pasted command, a Compose file or a systemd unit. It is never run,
    and no host is changed.
    """
    if bool(file) == running:
        raise click.UsageError("Give either FILE or --running.")
    if running and (given or accelerator or engine_version):
        raise click.UsageError("--set, --accelerator and --engine-version go with FILE.")
    # Imported here, so that --help and the playbook commands start at once.
    from inferfleet.cli.surveys import login_of, named_hosts, survey_new_hosts
    from inferfleet.fleet import LOCAL
    from inferfleet.plan.first_fleet import identify
    from inferfleet.plan.importers.commands import Notes
    from inferfleet.plan.importers.fleets import fleet_text
    from inferfleet.plan.importers.from_file import from_file
    from inferfleet.plan.importers.from_hosts import from_hosts

    notes, ssh = Notes(), login_of(login)
    names = named_hosts(hosts) if hosts else [LOCAL] if running else []
    try:
        if file:
            path = Path(os.path.expanduser(file))
            found, kind = from_file(path, given, accelerator, engine_version, notes)
        else:
            answers = survey_new_hosts(names, ssh, asks_sudo, with_servers=True)
            kinds = {host: identify(answers.surveys[host][1:]).kind for host in names}
            found, kind = from_hosts(kinds, answers.servers, notes)
        group = {"hosts": names, **({"ssh": ssh} if ssh else {}), "accelerator": kind}
        click.echo(text := fleet_text(found, group, notes), nl=False)
    finally:
        # Also before an error, which a note may explain.
        for line in notes.lines():
            warn(printable(line))
    _validate(text)


def _validate(text: str) -> None:
    from inferfleet.cli.validation import load_offline

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "fleet.yaml")).write_text(text, encoding="utf-8")
        try:
            load_offline(str(path))
        except Failure as failure:
            faults = str(failure).replace(f"{path}:", "line ").replace(f"{folder}/", "./")
            raise Failure(f"The fleet file is printed, but it needs a change:\n{faults}") from None
