"""Commands that read results."""

import json
import sys
from dataclasses import asdict

import click

from inferfleet.cli.options import AMOUNT, PATH, cost_option, examples, json_option
from inferfleet.errors import Failure

# Apart from 1, so that a script can tell a regression from a refusal.
REGRESSION = 3


@click.command(epilog=examples("report", "report results/20261201-090000-1a2b --format csv"))
@click.argument("run", required=False, type=PATH)
@click.option(
    "--format",
    "form",
    type=click.Choice(["html", "md", "csv"], case_sensitive=False),
    help="Print the report in this form, and write nothing.",
)
def report(run: str | None, form: str | None) -> None:
    """Write a run's report.html, report.md and report.csv again.

    RUN is a folder under results/. The default is the newest run.
    """
    # Imported here, so that --help and the playbook commands start at once.
    from inferfleet.fleet import fleet_path
    from inferfleet.plan.templates import Templates
    from inferfleet.results.analysis.verdicts import print_verdicts
    from inferfleet.results.report import reports, write_reports
    from inferfleet.results.storage.folder import REPORT
    from inferfleet.results.storage.reader import find_run, read_run
    from inferfleet.results.terminal.table import plain_console

    results, templates = read_run(find_run(run)), Templates.of(fleet_path())
    if form:
        click.echo(reports(results, templates)[form].encode(errors="replace"), nl=False)
        return
    if not results.folder.is_dir():
        raise Failure(f"{run} is one summary, with no folder to write to. Add --format.")
    write_reports(results, templates)
    print_verdicts(console := plain_console(sys.stdout), results)
    console.print(f"Report: {results.folder / REPORT}", soft_wrap=True)


@click.command(epilog=examples("compare results/20261201-090000-1a2b results/20261202-090000-3c4d"))
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@click.option(
    "--tolerance",
    type=click.IntRange(0, 99),
    default=5,
    show_default=True,
    metavar="PERCENT",
    help="A smaller change never counts as a regression.",
)
@json_option
def compare(before: str, after: str, tolerance: int, as_json: bool) -> None:
    """Say what has changed between two runs. Exits with 3 on a regression.

    BEFORE and AFTER are folders under results/, or summaries from `inferfleet load --json`.
    """
    from inferfleet.results.analysis import comparison
    from inferfleet.results.storage.reader import find_run, read_run, reading
    from inferfleet.results.terminal.table import plain_console

    runs = [read_run(find_run(given)) for given in (before, after)]
    with reading(f"{before} or {after}"):
        found = comparison.compare(runs[0], runs[1], tolerance / 100)
    is_regression = any(one.is_regression for one in found)
    if as_json:
        services = [one.as_json() for one in found]
        click.echo(json.dumps({"regression": is_regression, "services": services}, indent=2))
    else:
        console = plain_console(sys.stdout)
        for one in found:
            comparison.print_comparison(console, one)
        is_partial = any(None in (row.before, row.after) for one in found for row in one.figures)
        passed = "No regression in what was measured." if is_partial else "No regression."
        console.print(f"\n{'That is a regression.' if is_regression else passed}", style="bold")
    if is_regression:
        raise SystemExit(REGRESSION)


@click.command(epilog=examples("size results/20261201-090000-1a2b --rate 120"))
@click.argument("run", type=PATH)
@click.option("--rate", type=AMOUNT, required=True, metavar="R", help="Requests a second, at peak.")
@click.option("--service", metavar="NAME", help="Which service, if the run has measured several.")
@cost_option
@json_option
def size(
    run: str, rate: float, service: str | None, cost_per_hour: float | None, as_json: bool
) -> None:
    """Say how many hosts a rate of requests needs, and what they cost.

    RUN is a folder under results/, or a summary from `inferfleet load --json`.
    """
    from inferfleet.results.analysis import sizing
    from inferfleet.results.storage.reader import find_run, read_run, reading
    from inferfleet.results.terminal.table import plain_console

    results = read_run(find_run(run))
    with reading(run):
        found = sizing.size(results, rate, service, cost_per_hour)
        if as_json:
            click.echo(json.dumps(asdict(found), indent=2))
        else:
            sizing.print_sizing(plain_console(sys.stdout), found)
