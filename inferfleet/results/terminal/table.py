"""The table that ends a run, and the lines beneath it. All values are shown as plain text."""

import io
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from inferfleet.probe.stats.summary import throughput
from inferfleet.results.control_codes import printable as printable
from inferfleet.results.service_result import ServiceResult
from inferfleet.results.terminal import grouping

# A file or a pipe has no edge to fold at.
UNFOLDED = 1000

_MEASURABLE = ("serving", "done")
_COLOURS = {
    **dict.fromkeys(_MEASURABLE, "green"),
    **dict.fromkeys(("stopped", "removed", "batch running", "batch ended"), "cyan"),
    **dict.fromkeys(("trial running", "trial ended", "spare"), "cyan"),
    **dict.fromkeys(("not installed", "paused", "verifying"), "yellow"),
}


def plain_console(file: TextIO) -> Console:
    # Where the locale is not UTF-8, a sign that it lacks must not end the run.
    if isinstance(file, io.TextIOWrapper) and file.errors in ("strict", "surrogateescape"):
        file.reconfigure(errors="replace")
    width = None if file.isatty() else UNFOLDED
    return Console(file=file, width=width, highlight=False, markup=False, emoji=False)


def print_results(
    console: Console, service_results: Sequence[ServiceResult], grouped: bool = False
) -> None:
    def look(row: ServiceResult) -> Hashable:
        return (row.service, row.release, row.state, row.results) if grouped else id(row)

    table = _table(grouping.alike(service_results, look))
    unbounded = console.options.update_width(10 * console.width)
    if console.measure(table, options=unbounded).maximum <= console.width:
        console.print(table)
        return
    # A path that is folded within a column cannot be copied.
    del table.columns[-1]
    console.print(table)
    for folder in dict.fromkeys(filter(None, (result.results for result in service_results))):
        console.print(Text(f"Results: {folder}"), soft_wrap=True)


def new_table(*columns: Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def state_cell(state: str) -> Text:
    return Text(state, style=_COLOURS.get(state, "red"))


def _table(groups: Sequence[Sequence[ServiceResult]]) -> Table:
    table = new_table(
        *(Column(name, overflow="fold") for name in ("host", "service", "release", "state")),
        Column("tokens/s", justify="right", no_wrap=True),
        Column("first token", justify="right"),
        Column("results"),
    )
    for group in groups:
        result = group[0]
        shown = [row.figures for row in group if row.is_measured and row.state in _MEASURABLE]
        waits = [figures["median_ttft_ms"] for figures in shown if "median_ttft_ms" in figures]
        table.add_row(
            Text(grouping.name_hosts([row.host for row in group], crowded=True)),
            Text(result.service),
            Text(result.release or "-"),
            state_cell(result.state),
            grouping.spread(list(map(throughput, shown)), "{:,.1f}".format),
            grouping.spread(waits, "{:,.0f}".format) + " ms" if waits else "-",
            Text(str(result.results or "-")),
        )
    return table


def proof_lines(result: ServiceResult, run: str) -> Iterator[str]:
    """What the model said, and how it was measured."""
    proof = result.proof
    when = "" if proof["run"] == run else f", as verified in run {proof['run']}"
    yield f"{result.service} on {result.host}{when}:"
    for asked in proof.get("answers", []):
        yield f"  asked     {one_line(asked['prompt'])}"
        yield f"  answered  {one_line(asked['answers'][0])}"
    if figures := result.figures:
        load = proof["workload"]
        out = f" and {load['output_tokens']} out" if load["output_tokens"] else ""
        yield (
            f"  measured  {figures['completed']} requests of {load['input_tokens']} tokens in"
            f"{out}, {load['concurrency']} at a time"
        )
        if (rate := figures.get("spec_decode_acceptance_rate")) is not None:
            yield f"  accepted  {rate:.1f}% of the draft's tokens"
        yield from (f"  but       {warning}" for warning in figures["warnings"])


def failure_lines(failures: Mapping[str, str]) -> Iterator[str]:
    """One message for each cause, with the hosts that share it."""
    hosts_by_cause: dict[str, list[str]] = {}
    for host, cause in failures.items():
        shared = grouping.without_name(cause, host) if len(failures) > grouping.FEW_HOSTS else cause
        hosts_by_cause.setdefault(shared, []).append(host)
    for cause, hosts in hosts_by_cause.items():
        yield printable(f"{grouping.name_hosts(hosts)}: {grouping.with_name(cause, hosts)}")


def plain(text: str) -> str:
    return printable(text).strip()


def one_line(text: str, most: int = 200) -> str:
    line = " ".join(plain(text).split())
    return line if len(line) <= most else line[:most] + "..."
