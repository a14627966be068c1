"""The `inferfleet` command."""

from importlib import import_module

import click

from inferfleet.cli import playbooks
from inferfleet.cli.options import examples
from inferfleet.errors import Failure
from inferfleet.results.terminal.streams import guard_streams

# Each with its module. A playbook becomes another process, and should not wait for their imports.
_OWN_COMMANDS = {
    "bundle": "lock",
    "compare": "reports",
    "completion": "init",
    "init": "init",
    "load": "load",
    "lock": "lock",
    "recipes": "init",
    "render": "inspect",
    "report": "reports",
    "schema": "init",
    "validate": "inspect",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *_OWN_COMMANDS})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # click suggests a near miss from among those that it has.
        wanted = [cmd_name] if cmd_name in self.list_commands(ctx) else list(_OWN_COMMANDS)
        for name in set(wanted) - set(self.commands):
            self.add_command(getattr(import_module(f"inferfleet.cli.{_OWN_COMMANDS[name]}"), name))
        return self.commands.get(cmd_name)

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
        "validate fleet.yaml",
        "serve fleet.yaml --dry",
        "serve fleet.yaml -y --limit node01",
    ),
)
@click.version_option(package_name="inferfleet")
def cli() -> None:
    """Take hosts from a bare OS to a warmed, measured LLM endpoint.

    FLEET is a fleet file. It defaults to the variable FLEET, then to inventories/local.yaml, then
    to inventories/fleet.yaml.

    Exit statuses: 0 done, 1 failed or refused, 2 wrong usage, 3 drift or regression, 130 Ctrl-C.
    """


for command in playbooks.COMMANDS:
    cli.add_command(command)


def main() -> None:
    try:
        with guard_streams():
            cli()
    except Failure as failure:
        raise SystemExit(str(failure)) from None
