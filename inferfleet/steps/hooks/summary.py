"""The end of a run: the table, and what went wrong."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from inferfleet.errors import Failure, Problem
from inferfleet.fleet.parsing.text import save_text
from inferfleet.plan.host.ownership import marked
from inferfleet.probe.records import is_worker
from inferfleet.results.control_codes import printable
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.storage.folder import REPORT
from inferfleet.results.terminal import table
from inferfleet.results.terminal.curl import curl_line
from inferfleet.results.terminal.grouping import alike, name_hosts
from inferfleet.results.terminal.problems import print_problems, problems_as_json
from inferfleet.results.terminal.status import (
    UNWELL,
    GatewayStatus,
    ReplicaStatus,
    Status,
    print_history,
    print_status,
)
from inferfleet.results.terminal.usage import print_usage
from inferfleet.steps.console import console
from inferfleet.steps.context.run import Run
from inferfleet.steps.ssh import address_of


def _output(run: Run) -> Console:
    # With --json, standard output is pyinfra's.
    return table.plain_console(sys.stderr if run.options["json_output"] else sys.stdout)


def show_report(run: Run, verdict: str | None) -> int:
    """End a run of `check`, and return its exit status."""
    if verdict:
        show_problems(run, verdict)
        return 1
    problems = {host: list(run.problems.get(host, [])) for host in run.hosts}
    for host, failure in run.failures.items():
        problem = Problem.of("access", failure)
        problems[host].append(replace(problem, fix=problem.fix or "Try ssh with the same login."))
    if run.report == "json":
        print(problems_as_json(problems), file=_output(run).file)
    else:
        print_problems(_output(run), problems)
    return int(any(problem.is_error for found in problems.values() for problem in found))


def show_status(run: Run) -> int:
    """End a run of `status`, and return its exit status."""
    fleet, found = run.file.fleet, run.status or Status()
    replicas, gateways = list(found.replicas), list(found.gateways)
    for host in (host for host in run.hosts if host in run.failures):
        names = filter(run.selects, fleet.services_on(host))
        replicas += [ReplicaStatus(host, name, None, "unreachable") for name in names]
        names = filter(run.selects_gateway, fleet.gateways_on(host))
        gateways += [GatewayStatus(host, name) for name in names]
    replicas.sort(key=lambda row: run.hosts.index(row.host))
    for host, reason in run.out.items():
        names = filter(run.selects, fleet.services_on(host))
        replicas += [ReplicaStatus(host, name, None, "out", out=reason) for name in names]
    status = Status(replicas, gateways, found.cards)
    if run.asks_for("status") == "json":
        print(status.as_json(), file=_output(run).file)
    else:
        print_status(_output(run), status, run.is_crowded)
    exit_status = UNWELL if run.failures else status.exit_status
    run.failures = status.faults | run.failures
    trouble = _write_targets(run, Path(run.data["targets"])) if run.data.get("targets") else None
    show_problems(run, trouble)
    return UNWELL if trouble else exit_status


def _write_targets(run: Run, path: Path) -> str | None:
    """Returns the error, if the file cannot be written."""
    # Imported here so that other runs do not pay for it.
    from inferfleet.plan.release.prometheus import scrape_targets

    surveys = {host: plan.seen for host, plan in run.plans.items()}
    addresses = {host: address_of(host) for host in run.hosts}
    try:
        targets, warnings = scrape_targets(run.file, addresses, surveys)
        save_text(path.expanduser(), json.dumps(targets, indent=2) + "\n")
    except Failure as failure:
        return str(failure)
    for warning in warnings:
        console.print(f"warning: {warning}", soft_wrap=True)
    return None


def show_history(run: Run) -> None:
    entries = sorted(run.history, key=lambda entry: str(entry.get("time")))
    if run.asks_for("history") == "json":
        print(json.dumps(entries, indent=2), file=_output(run).file)
    else:
        print_history(_output(run), entries)


def show_usage(run: Run) -> None:
    if run.usage and run.asks_for("usage") == "json":
        print(run.usage.as_json(), file=_output(run).file)
    elif run.usage:
        print_usage(_output(run), run.usage)


def show_summary_as_json(run: Run, verdict: str | None, exit_status: int) -> None:
    """All that the closing table and the lines beneath it would say."""
    rows = [
        {key: getattr(row, key) for key in ("host", "service", "release", "previous", "state")}
        | {"figures": row.figures or None, "results": row.results and str(row.results)}
        | {"other_fleet": _other_fleet(run, row)}
        for row in _in_order(run)
    ]
    fleet_hosts = run.file.fleet.hosts if run.dry else ()
    summary = {
        "succeeded": not exit_status,
        "dry": run.dry,
        "services": rows,
        "plan": [
            {"host": host, "actions": actions, "services": run.switches.get(host, [])}
            for host in fleet_hosts
            if (actions := run.actions.get(host))
        ],
        "drivers": run.drivers,
        "tuning": [tuning.as_json() for tuning in run.tunings],
        "report": run.results and str(run.results.folder / REPORT),
        "failures": run.failures,
        "messages": [*filter(None, [verdict]), *run.verdicts, *run.notes],
    }
    print(json.dumps(summary, indent=2), file=_output(run).file)


def _in_order(run: Run) -> list[ServiceResult]:
    return sorted(run.service_results.values(), key=lambda row: run.hosts.index(row.host))


def _other_fleet(run: Run, row: ServiceResult) -> str | None:
    plan = run.plans.get(row.host)
    return plan.owned.other_owner(row.service) if plan else None


def show_results(run: Run) -> None:
    service_results, out = _in_order(run), _output(run)
    if run.goal == "install drivers":
        for hosts in alike(run.hosts, run.drivers.get if run.is_crowded else str):
            out.print(
                table.plain(f"{name_hosts(hosts)}: driver {run.drivers.get(hosts[0]) or 'none'}")
            )
    elif service_results and run.goal != "tune":
        out.print()
        rows = [
            replace(row, service=table.plain(marked(row.service, _other_fleet(run, row))))
            for row in service_results
        ]
        table.print_results(out, rows, run.is_crowded)
    if run.goal in ("tune", "benchmark", "evaluate"):
        # Imported here so that other runs do not pay for them.
        from inferfleet.results.analysis.tuning import print_tuning
        from inferfleet.results.analysis.verdicts import print_verdicts

        for tuning in run.tunings:
            print_tuning(out, tuning)
        if run.goal != "tune" and run.results:
            print_verdicts(out, run.results)
    if run.results:
        out.print(f"Report: {run.results.folder / REPORT}", soft_wrap=True)
    if run.verdicts:
        return
    lines = _advice(run, service_results) if run.serves else run.notes
    for line in lines:
        out.print(printable(line), soft_wrap=True)


def _advice(run: Run, service_results: list[ServiceResult]) -> Iterator[str]:
    fleet = run.file.fleet
    serving = [
        row for row in service_results if row.state == "serving" and row.host not in run.failures
    ]
    heads = [row for row in serving if not is_worker(row.manifest)]
    for name, service in fleet.services.items():
        if not (example := next((row for row in heads if row.service == name), None)):
            continue
        ssh = fleet.hosts[example.host].ssh
        yield ""
        yield from table.proof_lines(example, run.id)
        gateway = fleet.gateway_of(name)
        address = address_of(gateway.public_host if gateway else example.host)
        yield f"\nTry it:\n  {curl_line(example, service, ssh, address, gateway)}"
    if any(row.service in fleet.services for row in serving):
        limits = [f"--{key}={value}" for key in ("limit", "exclude") for value in run.options[key]]
        limits += [f"--service={name}" for name in run.chosen_services]
        yield f"\nStop it:\n  {shlex.join([_our_command(), 'stop', str(run.file.path), *limits])}"


def _our_command() -> str:
    """As it must be typed here, where the virtual environment may not be active."""
    beside_python = Path(sys.executable).with_name("inferfleet")
    if shutil.which("inferfleet") or not beside_python.exists():
        return "inferfleet"
    nearby = beside_python.is_relative_to(Path.cwd())
    return os.path.relpath(beside_python) if nearby else str(beside_python)


def show_problems(run: Run, verdict: str | None) -> None:
    hosts = [*run.hosts, *(plan.host.name for plan in run.outsiders)]
    in_order = {host: run.failures[host] for host in hosts if host in run.failures}
    left_with = {host: " ".join(run.outcomes.get(host, [])) for host in run.hosts}
    outcomes = table.failure_lines({host: text for host, text in left_with.items() if text})
    lines = [*table.failure_lines(in_order), *filter(None, [verdict])]
    if run.verdicts or run.outcomes:
        lines += ["", *run.verdicts, *outcomes]
    if lines:
        console.print(printable("\n" + "\n".join(lines)), style="red", soft_wrap=True)
