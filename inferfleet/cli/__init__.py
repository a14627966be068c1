"""The `inferfleet` command."""

import click

from inferfleet.cli import inspect, load, locking, playbooks, reports
from inferfleet.errors import Failure


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click's own status would be that of a failure.
            raise SystemExit(130) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inferfleet")
def cli() -> None:
    """Take hosts from a bare OS to a warmed, measured LLM endpoint.

    FLEET is a fleet file. It defaults to the variable FLEET, then to inventories/local.yaml.

    \b
      inferfleet validate fleet.yaml
      inferfleet serve fleet.yaml --dry
      inferfleet serve fleet.yaml -y --limit node01
    """


for command in (
    *playbooks.COMMANDS,
    inspect.validate,
    inspect.render,
    locking.lock,
    locking.bundle,
    load.load,
    reports.report,
    reports.compare,
):
    cli.add_command(command)


def main() -> None:
    try:
        cli()
    except Failure as failure:
        raise SystemExit(str(failure)) from None
