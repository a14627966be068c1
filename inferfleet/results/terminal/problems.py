"""The report of `check`, as a table or as JSON."""

import json
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from inferfleet.errors import Problem
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.table import plain

Problems = Mapping[str, Sequence[Problem]]


def problems_as_json(problems: Problems) -> str:
    rows = [
        {"host": host, "severity": one.severity, "check": one.check}
        | {"problem": one.cause, "fix": one.fix}
        for host, found in problems.items()
        for one in found
    ]
    return json.dumps(rows, indent=2)


def print_problems(console: Console, problems: Problems) -> None:
    """One row for each problem, with the hosts that share it. Errors come first."""
    hosts: dict[Problem, list[str]] = {}
    for host, found in problems.items():
        for problem in found:
            hosts.setdefault(problem, []).append(host)
    columns = (Column(name, overflow="fold") for name in ("hosts", "", "check", "problem", "fix"))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for problem in sorted(hosts, key=lambda problem: not problem.is_error):
        table.add_row(
            Text(name_hosts(hosts[problem])),
            Text(problem.severity, style="red" if problem.is_error else "yellow"),
            *(Text(plain(text)) for text in (problem.check, problem.cause, problem.fix)),
        )
    if hosts:
        console.print(table)
    able = sum(not any(one.is_error for one in found) for found in problems.values())
    console.print(f"{able} of {len(problems)} hosts can run this fleet.")
