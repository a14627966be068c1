"""The fleet file as a pyinfra inventory, and the refusals that come before any connection."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import LOCAL, FleetFile, fleet_path, load_fleet
from inferfleet.fleet.access import read_access
from inferfleet.plan.validate.checks import check_fleet
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.streams import guard_streams
from inferfleet.steps.context.config import data_of
from inferfleet.steps.context.run import Run
from inferfleet.steps.deadline import deadline
from inferfleet.steps.hooks.selection import RETIRED, select_hosts
from inferfleet.steps.hooks.shutdown import guard
from inferfleet.steps.ssh import allow_connections, host_data

# Every line of a host's history repeats it.
MAX_NOTE = 500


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
        selection = select_hosts(file.fleet, context.params)
        run = Run(file, context.params, selection.hosts, out=selection.out)
        # Known from the start, so that `check` reports even when no host answers.
        run.report = run.asks_for("problems")
        # Likewise from the start, as pyinfra connects before it reads a playbook.
        playbooks = [os.path.basename(path) for path in run.options["operations"]]
        if run.asks_for("status") or playbooks == ["status.py"]:
            deadline.begin(run.data.get("timeout"), len(run.hosts))
        _refuse_prompt_without_terminal(run)
        _refuse_bad_options(run.options)
        allow_connections(len(run.hosts))
        shown = (name for name in file.fleet.hosts if name not in selection.hidden)
        everyone = [(name, _data(file, name, run)) for name in shown]
    except Failure as failure:
        raise SystemExit(str(failure)) from None
    Run.current = run
    run.clock.begin("connect")
    context.with_resource(guard(run))
    run.warn(warnings)
    if retired := file.fleet.groups.get(RETIRED):
        text = "is not in the fleet file. Only what this fleet has put there is touched."
        run.warn(f"{host} {text}" for host in retired.hosts)
    for option, hosts in selection.partners.items():
        if hosts:
            run.say(f"--{option} takes in {name_hosts(hosts)} too, as a replica goes as a whole.")
    groups = {
        name: [host for host in group.hosts if host not in selection.hidden]
        for name, group in file.fleet.groups.items()
    }
    return {"all": everyone, **groups, **selection.groups}


def _data(file: FleetFile, host: str, run: Run) -> dict[str, Any]:
    if not (host in run.hosts or file.fleet.gateways_on(host)):
        return {}
    name = file.fleet.group_of(host)
    group, own = file.fleet.groups[name].for_host(host), file.fleet.override(host).ssh

    @contextmanager
    def blaming_its_keys(*keys: str) -> Iterator[None]:
        with file.at("groups", name):
            try:
                yield
            except SettingError as error:
                error.keys = (*keys, *error.keys)
                if error.keys[0] == "ssh" and own.model_fields_set & {*error.keys[1:2]}:
                    error.keys = ("overrides", host, *error.keys)
                raise

    with blaming_its_keys():
        # Not among the host's data, which pyinfra prints on request.
        run.access[host] = read_access(group)
    with blaming_its_keys("ssh"):
        return {} if host == LOCAL else host_data(host, group.ssh)


def _refuse_bad_options(options: dict[str, Any]) -> None:
    """Those that pyinfra would pass on, or crash at."""
    if (key := options["ssh_key"]) and not os.path.isfile(os.path.expanduser(key)):
        raise Failure(f"--key {key} is not a file. Paths start at {os.getcwd()}.")
    if not 0 <= (port := options["ssh_port"] or 0) < 65536:
        raise Failure(f"--port {port} is no port. Write 1 to 65535.")
    data = data_of(options)
    if "exit_code" in data and not options["dry"]:
        raise Failure("--exit-code tells whether a run has something to do. Add --dry.")
    # As from a variable that is not set, which must not widen what the run does.
    for name in (name for name in ("service", "to") if not data.get(name, "x").strip(", ")):
        raise Failure(f"--{name} is empty. Give it a value, or leave it out.")
    for name in (name for name in ("message", "reason") if len(data.get(name, "")) > MAX_NOTE):
        raise Failure(f"The {name} may have {MAX_NOTE} characters at most. Shorten it.")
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
