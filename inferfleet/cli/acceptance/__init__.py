"""`make hardware-test`: takes a fleet through its life, and writes one file for a bug report."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from inferfleet.cli.acceptance.archive import write_archive
from inferfleet.cli.acceptance.commands import Commands, Interrupted, Step
from inferfleet.cli.acceptance.fleet_copy import marked_copy
from inferfleet.errors import Failure
from inferfleet.fleet import fleet_path, load_fleet
from inferfleet.results.storage.folder import RESULTS, new_run_id
from inferfleet.results.terminal.grouping import name_hosts

# By host and service.
Releases = dict[tuple[str, str], str]

_PLAN = """\
This will, on {hosts}:
  serve {services}, installing what is lacking, and put load on it
  restart every engine for a second release, and again to roll that back
It leaves the fleet serving, with no earlier release to roll back to."""


class Acceptance:
    """Each step raises Failure if the fleet does not do as it should."""

    def __init__(self, fleet: Path, run_id: str) -> None:
        self.fleet, self.run_id = fleet, run_id
        self.commands = Commands(fleet)
        self.first: Releases = {}
        self.earlier_runs = set(RESULTS.glob("*"))
        self.actions = {
            "validate": self.validate,
            "check": self.check,
            "serve": self.serve,
            "serve again": self.serve_again,
            "status": self.status,
            "bench": self.bench,
            "second release": self.second_release,
            "rollback": self.rollback,
            "status again": self.status_again,
        }
        self.steps = {name: Step(name) for name in self.actions}

    @property
    def runs(self) -> list[Path]:
        """The folders of results that have been written since it began."""
        return sorted(set(RESULTS.glob("*")) - self.earlier_runs)

    def run(self) -> bool:
        if all(self._take(self.steps[name], action) for name, action in self.actions.items()):
            return True
        if self.steps["validate"].has_passed:
            self.steps["collect"] = Step("collect")
            self._take(self.steps["collect"], lambda: self.commands.run("collect"))
        return False

    def _take(self, step: Step, action: Callable[[], object]) -> bool:
        began = time.monotonic()
        self.commands.begin(step)
        # The outcome if the fault is our own.
        step.outcome = "crashed"
        try:
            action()
            step.outcome = "passed"
        except Failure as failure:
            step.outcome, step.reason = "failed", str(failure)
        except Interrupted:
            step.outcome = "interrupted"
        finally:
            step.seconds = time.monotonic() - began
        return step.has_passed

    def validate(self) -> None:
        self.commands.run("validate")
        # So that a read-only folder is noticed before any host is touched.
        with marked_copy(self.fleet, self.run_id) as copy:
            load_fleet(copy)

    def check(self) -> None:
        self.commands.run("check")

    def serve(self) -> None:
        self.commands.run("serve", "-y")

    def serve_again(self) -> None:
        history, runs = self._report("history"), self.runs
        self.serve()
        if events := [event for event in self._report("history") if event not in history]:
            raise Failure("it had work to do: {service} was {event} on {host}.".format(**events[0]))
        # Any other change, as to a gateway or a model's files, is put on record.
        if self.runs != runs:
            raise Failure("it had work to do, and wrote results.")

    def status(self) -> None:
        self.first = self._releases()

    def bench(self) -> None:
        runs = self.runs
        self.commands.run("bench", "-y")
        written = [run for run in self.runs if run not in runs]
        # The figures of a replica that spans hosts are with its head.
        rows = self._report("status")["replicas"]
        workers = {(row["host"], row["service"]) for row in rows if row.get("rank")}
        for host, service in (place for place in self.first if place not in workers):
            if not any((run / host / service / "summary.json").exists() for run in written):
                raise Failure(f"it brought no results of {service} on {host}.")

    def second_release(self) -> None:
        with marked_copy(self.fleet, self.run_id) as copy:
            self.commands.run("serve", "-y", fleet=copy)
            second = self._releases(copy)
        for (host, service), release in self.first.items():
            if second.get((host, service)) in (release, None):
                raise Failure(f"{service} has no new release on {host}.")

    def rollback(self) -> None:
        self.commands.run("rollback", "-y")

    def status_again(self) -> None:
        now = self._releases()
        for (host, service), release in self.first.items():
            if now.get((host, service)) != release:
                raise Failure(f"{service} is not back on release {release} on {host}.")

    def _releases(self, fleet: Path | None = None) -> Releases:
        """`status` itself fails unless all serve and nothing has drifted."""
        rows = [row for row in self._report("status", fleet)["replicas"] if row["is_wanted"]]
        return {(row["host"], row["service"]): row["release"] for row in rows}

    def _report(self, command: str, fleet: Path | None = None) -> Any:
        try:
            return json.loads(self.commands.run(command, "--json", fleet=fleet))
        except ValueError:
            raise Failure(f"inferfleet {command} --json printed no JSON.") from None


def _confirm(path: Path, yes: bool) -> None:
    try:
        fleet = load_fleet(path).fleet
    except Failure:
        # The first step fails on it, and so no host is touched.
        return
    click.echo(_PLAN.format(hosts=name_hosts([*fleet.hosts]), services=", ".join(fleet.services)))
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.ClickException("There is no terminal to ask on. Give -y, or YES=1 to make.")
    click.confirm("Go ahead?", abort=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("fleet", type=click.Path(exists=True, dir_okay=False))
@click.option("-y", "--yes", is_flag=True, help="Go ahead without asking.")
def acceptance(fleet: str, yes: bool) -> None:
    """Serve, check, benchmark and roll back FLEET, and write one file for a bug report.

    It restarts the engines. It exits with 0 only if every step has passed.
    """
    _confirm(path := fleet_path(fleet), yes)
    test = Acceptance(path, new_run_id())
    archive = Path(f"hardware-test-{test.run_id}.zip")
    try:
        file = archive.open("xb")
    except OSError as error:
        raise click.ClickException(f"cannot write {archive}: {error.strerror}.") from None
    with test.commands.passing_signals_on():
        try:
            has_passed = test.run()
        finally:
            with file:
                summary = write_archive(file, path, [*test.steps.values()], test.runs)
    click.echo(f"\n{summary}")
    if test.steps["second release"].output and not test.steps["rollback"].has_passed:
        click.echo(f"Hosts may be left on the second release. To undo it: inferfleet serve {path}")
    click.echo(f"Wrote {archive}. It holds host names and prompts, and its secrets are masked.")
    signal = test.commands.signal
    raise SystemExit(0 if has_passed else 128 + signal if signal else 1)
