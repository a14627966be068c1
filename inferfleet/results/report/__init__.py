"""Writes a run's report: one page that opens offline, and the same as Markdown and CSV."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import jinja2

from inferfleet.plan.release.launch_text import hide_secrets
from inferfleet.plan.templates import OURS, Templates
from inferfleet.probe.stats.summary import LATENCIES
from inferfleet.results.analysis.cost import cost_per_million
from inferfleet.results.analysis.figures import Fleetwide
from inferfleet.results.analysis.setups import differences, grouped
from inferfleet.results.analysis.verdicts import verdict_on
from inferfleet.results.control_codes import escaped
from inferfleet.results.report.content import Row, Section, sections
from inferfleet.results.storage.folder import REPORT, write_text, writing
from inferfleet.results.storage.reader import RunResults, reading
from inferfleet.results.terminal.grouping import name_hosts
from inferfleet.results.terminal.table import failure_lines

FORMS = {"html": REPORT, "md": "report.md", "csv": "report.csv"}

_COLUMNS = (
    *("service", "host", "kind", "stage", "max_concurrency", "request_rate", "completed", "failed"),
    *("duration", "total_input_tokens", "total_output_tokens", "request_throughput"),
    *("request_goodput", "output_throughput", "total_token_throughput", "sustained_rate"),
    *(f"{figure}_{name}_ms" for name in LATENCIES for figure in ("mean", "median", "p99")),
    *("mean_power_w", "joules_per_token", "peak_memory_mib", "peak_temperature_c"),
    *("peak_kv_cache_usage", "preemptions", "prefix_cache_hit_rate", "straggler"),
    *("token_goodput", "cost_per_million_tokens"),
)


def write_reports(results: RunResults, templates: Templates = OURS) -> None:
    for form, text in reports(results, templates).items():
        with writing():
            write_text(results.folder / FORMS[form], text)


def reports(results: RunResults, templates: Templates = OURS) -> dict[str, str]:
    with reading(results.folder), templates.blamed():
        services = [Fleetwide(name, hosts) for name, hosts in results.services.items()]
        view = {
            "name": results.name,
            "run": results.record,
            "failures": list(failure_lines(dict(_failures(results)))),
            "tunings": [(one, _trials(one)) for one in results.record.get("tuning", [])],
            "services": list(map(_view, services)),
        }
        load = _environment(templates).get_template
        texts = {form: load(f"report.{form}.j2").render(view) for form in ("html", "md")}
        return {form: escaped(text) for form, text in (texts | {"csv": _csv(services)}).items()}


def _failures(results: RunResults) -> Iterator[tuple[str, str]]:
    for host, facts in results.record.get("hosts", {}).items():
        if texts := list(filter(None, [facts.get("failure"), *(facts.get("left_with") or [])])):
            yield host, "\n".join(texts)


def _view(service: Fleetwide) -> dict[str, Any]:
    (usual, hosts), *others = grouped(service.everyone).items()
    return {
        "name": service.name,
        "verdict": verdict_on(service),
        "sections": sections(service),
        "setup": usual,
        "launch": list(map(hide_secrets, usual.launch)),
        "hosts": name_hosts(hosts),
        "others": [(name_hosts(some), list(differences(usual, other))) for other, some in others],
    }


def _trials(tuning: Mapping[str, Any]) -> Section:
    names = ("settings", "host", "gain", "notes")
    rows = [Row(dict(zip(names, row, strict=True))) for row in tuning["table"]]
    return Section("Trials", rows=rows)


def _csv(services: list[Fleetwide]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for service in services:
        for row in _csv_rows(service):
            row = {**row, **row.get("telemetry", {}), "service": service.name}
            writer.writerow({key: _cell(value) for key, value in row.items() if key in _COLUMNS})
    return text.getvalue()


def _csv_rows(service: Fleetwide) -> Iterator[dict[str, Any]]:
    if len(service.hosts) > 1:
        cost = {"cost_per_million_tokens": cost_per_million(service.hosts)}
        yield {**service.summary, **cost, "kind": "fleet"}
    for one in service.everyone:
        if one.has_figures:
            is_slow = str(one.host in service.stragglers).lower()
            cost = {"cost_per_million_tokens": cost_per_million([one])}
            yield {**one.summary, **cost, "host": one.host, "kind": "host", "straggler": is_slow}
        for kind in ("sweep", "search", "repeats"):
            for entry in one.summary.get(kind, []):
                yield {**entry, "host": one.host, "kind": kind.removesuffix("s")}


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, float):
        return round(value, 6)
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) else value


def _markdown(value: object) -> str:
    text = " ".join(escaped(str(value)).split())
    return re.sub(r"[\\`*_\[\]<>|&#~$!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


@cache
def _environment(templates: Templates) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=templates.loader,
        autoescape=jinja2.select_autoescape(["html.j2", "svg.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["md"] = _markdown
    return environment
