"""The fleet file as a pyinfra inventory, and the refusals that come before any connection."""

import os
import sys
from fnmatch import fnmatch
from typing import Any

import click

from inferfleet.errors import Failure, suggest
from inferfleet.fleet import LOCAL, Fleet, FleetFile, fleet_path, load_fleet
from inferfleet.fleet.access import read_access
from inferfleet.plan.validate.checks import check_fleet
from inferfleet.results.terminal.streams import guard_streams
from inferfleet.steps.context.run import Run
from inferfleet.steps.deadline import deadline
from inferfleet.steps.hooks.shutdown import guard
from inferfleet.steps.ssh import allow_connections, host_data


def load_inventory() -> dict[str, list[Any]]:
    """Return pyinfra's groups, and watch over the rest of the run. For inventory.py to call."""
    # pyinfra passes its command line to nobody, but while the inventory loads, click has it.
    context = click.get_current_context()
    context.with_resource(guard_streams())
    if os.environ.get("NO_COLOR"):
        context.color = False
    try:
        file = load_fleet(fleet_path())
        warnings = check_fleet(file)
        run = Run(file, context.params, _selected_hosts(file.fleet, context.params))
        # Known from the start, so that `check` reports even when no host answers.
        run.report = run.asks_for("problems")
        # Likewise from the start, as pyinfra connects before it reads a playbook.
        playbooks = [os.path.basename(path) for path in run.options["operations"]]
        if run.asks_for("status") or playbooks == ["status.py"]:
            deadline.begin(run.data.get("timeout"), len(run.hosts))
        _refuse_prompt_without_terminal(run)
        _refuse_bad_options(run.options)
        allow_connections(len(run.hosts))
        everyone = [(name, _data(file, name, run)) for name in file.fleet.hosts]
    except Failure as failure:
        raise SystemExit(str(failure)) from None
    Run.current = run
    run.clock.begin("connect")
    context.with_resource(guard(run))
    run.warn(warnings)
    return {"all": everyone} | {name: group.hosts for name, group in file.fleet.groups.items()}


def _data(file: FleetFile, host: str, run: Run) -> dict[str, Any]:
    if not (host in run.hosts or file.fleet.gateways_on(host)):
        return {}
    name, group = next(pair for pair in file.fleet.groups.items() if host in pair[1].hosts)
    with file.at("groups", name):
        # Not among the host's data, which pyinfra prints on request.
        run.access[host] = read_access(group)
    with file.at("groups", name, "ssh"):
        return {} if host == LOCAL else host_data(host, group.ssh)


def _selected_hosts(fleet: Fleet, options: dict[str, Any]) -> list[str]:
    """pyinfra only warns of a pattern that matches nothing, and then succeeds in doing nothing."""
    groups = {"all": list(fleet.hosts)} | {name: g.hosts for name, g in fleet.groups.items()}

    def matching(option: str) -> set[str]:
        hosts: set[str] = set()
        for pattern in options[option]:
            found = groups.get(pattern) or [h for h in fleet.hosts if fnmatch(h, pattern)]
            if not found:
                advice = suggest(pattern, [*fleet.groups, *list(fleet.hosts)[:50]])
                if "," in pattern:
                    advice = f"Give --{option} once for each."
                raise Failure(f"--{option} {pattern} matches no host or group. {advice}")
            hosts.update(found)
        return hosts

    chosen = (matching("limit") or set(fleet.hosts)) - matching("exclude")
    if not chosen:
        raise Failure("--exclude leaves no host. Exclude fewer.")
    return [host for host in fleet.hosts if host in chosen]


def _refuse_bad_options(options: dict[str, Any]) -> None:
    """Those that pyinfra would pass on, or crash at."""
    if (key := options["ssh_key"]) and not os.path.isfile(os.path.expanduser(key)):
        raise Failure(f"--key {key} is not a file. Paths start at {os.getcwd()}.")
    if not 0 <= (port := options["ssh_port"] or 0) < 65536:
        raise Failure(f"--port {port} is no port. Write 1 to 65535.")
    if (options["parallel"] or 0) < 0:
        raise Failure("--parallel counts hosts. Write 1 or more.")


def _refuse_prompt_without_terminal(run: Run) -> None:
    if not run.will_prompt:
        return
    if run.options["json_output"]:
        raise Failure("With --json, pass -y to go ahead, or --dry to see what would change.")
    if sys.stdin is None or not os.isatty(sys.stdin.fileno()):
        raise Failure(
            "There is no terminal to confirm on. Pass -y to go ahead, or --dry to see what would "
            "change."
        )
