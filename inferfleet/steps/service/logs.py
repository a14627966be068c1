"""Follows the engines' logs across hosts."""

from collections.abc import Collection
from itertools import cycle
from typing import Any

import click
import gevent
from pyinfra import logger

from inferfleet.errors import Failure, suggest
from inferfleet.probe.service import tailing
from inferfleet.results.terminal.streams import is_output_closed
from inferfleet.results.terminal.table import printable
from inferfleet.steps.context.run import HostPlan, PreflightError
from inferfleet.steps.context.survey import survey_fleet

POLL_SECONDS = 0.5
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue")


def follow_logs(services: Collection[str], backlog: int, follow: bool) -> None:
    """Print each replica's last `backlog` lines and, with `follow`, new ones until interrupted."""
    run = survey_fleet()
    run.pursue("show logs")
    plans = run.plans.values()
    known = [*run.file.fleet.services, *(name for plan in plans for name in plan.seen.services)]
    for name in (name for name in services if name not in known):
        raise PreflightError(f'There is no service "{name}". {suggest(name, dict.fromkeys(known))}')
    if not any(name in plan.seen.services for plan in plans for name in services or plan.services):
        raise PreflightError("Nothing is installed on these hosts, so there is no log. Run serve.")
    colours = dict(zip(run.plans, cycle(_COLOURS), strict=False))

    def show(plan: HostPlan) -> None:
        if names := list(services or plan.services):
            _show(plan, names, backlog, follow, colours[plan.host.name])

    run.call_once(lambda: run.each(show, plans))


def _show(plan: HostPlan, names: list[str], backlog: int, follow: bool, colour: str) -> None:
    cursors: dict[str, Any] = {}
    if follow:
        plan.agent.persevere()
    while True:
        try:
            page = plan.agent.remote(tailing.read_logs)(names, cursors, backlog)
        except Failure as failure:
            logger.warning(f"{plan.host.print_prefix}{failure}")
            plan.fail(failure)
            return
        cursors = page["cursors"]
        for replica, lines in page["lines"].items():
            prefix = click.style(f"{plan.host.name} {replica} |", fg=colour)
            click.echo("".join(f"{prefix} {printable(line)}\n" for line in lines), nl=False)
        if not follow or is_output_closed():
            return
        gevent.sleep(POLL_SECONDS)
