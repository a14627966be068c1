"""Options and helpers that several commands share."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from inferfleet.errors import Failure

Command = Callable[..., None]

# Unchecked, for our own messages to say what is wrong. The type lets a shell complete it.
PATH = click.Path(readable=False)


class _Amount(click.FloatRange):
    """click lets nan through any range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


AMOUNT = _Amount(0.001, 10_000_000)

cost_option = click.option(
    "--cost-per-hour", type=AMOUNT, metavar="PRICE", help="What one host costs for an hour."
)
fleet_argument = click.argument("fleet", required=False, type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def examples(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  inferfleet {line}" for line in lines)


def warn(text: str) -> None:
    click.echo(f"warning: {text}", err=True)


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    # Under nohup a hang-up is ignored, and stays so.
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def choosing_hosts(command: Command) -> Command:
    hosts: dict[str, Any] = {"multiple": True, "metavar": "HOSTS", "shell_complete": _hosts}
    for option in (
        click.option(
            "--exclude", help="Leave out this host, glob or group. May be repeated.", **hosts
        ),
        click.option("--limit", help="Only this host, glob or group. May be repeated.", **hosts),
        fleet_argument,
    ):
        command = option(command)
    return command


def login_options(command: Command) -> Command:
    for option in (
        click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="The SSH port."),
        click.option("--key", type=PATH, metavar="FILE", help="The SSH private key."),
        click.option("--user", metavar="NAME", help="The SSH user, if ssh_config does not set it."),
    ):
        command = option(command)
    return command


ask_sudo_option = click.option(
    "-K", "--ask-sudo-password", "asks_sudo", is_flag=True, help="Ask once, for all hosts."
)


def _hosts(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    from inferfleet.fleet import fleet_path, load_fleet

    # While an option lacks its value, click leaves the arguments unassigned.
    given = context.params.get("fleet") or next(iter(context.args), None)
    try:
        fleet = load_fleet(fleet_path(given)).fleet
    except Failure:
        return []
    return [name for name in (*fleet.groups, *fleet.hosts) if name.startswith(typed)]
