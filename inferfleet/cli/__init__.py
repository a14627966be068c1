"""The `inferfleet` command."""

import click

from inferfleet.cli import (
    endpoints,
    init,
    inspect,
    load,
    lock,
    monitoring,
    playbooks,
    reports,
)
from inferfleet.cli.init import importing
from inferfleet.cli.options import examples
from inferfleet.errors import Failure
from inferfleet.results.terminal.streams import guard_streams


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click's own status would be that of a failure.
            raise SystemExit(130) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "init lab --hosts 'gpu[01-04]' --user ops",
        "import launch.sh --hosts 'gpu[01-04]' > fleet.yaml",
        "validate fleet.yaml",
        "serve fleet.yaml --dry",
        "serve fleet.yaml -y --limit node01",
    ),
)
@click.version_option(package_name="inferfleet")
def cli() -> None:
    """Take hosts from a bare OS to a warmed, measured LLM endpoint.

    FLEET is a fleet file. The default is the variable FLEET, then inventories/local.yaml, then
    inventories/fleet.yaml.

    Exit statuses: 0 done, 1 failed or refused, 2 wrong usage, 3 drift, regression or work to do,
    130 Ctrl-C.
    """


for command in (
    *playbooks.COMMANDS,
    *(init.init, init.recipes, init.schema, init.completion, inspect.validate, inspect.render),
    *(lock.lock, lock.bundle, load.load, reports.report, reports.compare, monitoring.monitoring),
    *(endpoints.endpoints, reports.size, importing.import_),
):
    cli.add_command(command)


def main() -> None:
    try:
        with guard_streams():
            cli()
    except Failure as failure:
        raise SystemExit(str(failure)) from None
