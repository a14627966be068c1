"""The parts of a service's report: tables, and charts for the page that can show them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inferfleet.probe.loadgen.mlperf.logs import complaint
from inferfleet.probe.stats.summary import throughput
from inferfleet.probe.stats.telemetry import Tick, cards_in, host_power
from inferfleet.results.analysis.cost import cost_per_million, priced_tokens
from inferfleet.results.analysis.figures import Fleetwide, margin, merit
from inferfleet.results.analysis.verdicts import amount
from inferfleet.results.report.charts import Chart, Line, Point, histogram, thinned
from inferfleet.results.storage.reader import Measured

# More hosts than this share a colour, and only stragglers stand out.
MAX_COLOURS = 5

Summary = Mapping[str, Any]
_NAMES = {
    "ttft": "First token",
    "tpot": "Each later token",
    "itl": "Gaps between chunks",
    "e2el": "Whole reply",
}
_LATENCY_COLUMNS = {
    "first token, median": "median_ttft_ms",
    "first token, p99": "p99_ttft_ms",
    "each token, median": "median_tpot_ms",
    "each token, p99": "p99_tpot_ms",
    "reply, p99": "p99_e2el_ms",
}
# Each with its key and its scale.
_TELEMETRY_COLUMNS = {
    "power (W)": ("mean_power_w", 1),
    "J/token": ("joules_per_token", 1),
    "hottest (°C)": ("peak_temperature_c", 1),
    "KV cache (%)": ("peak_kv_cache_usage", 100),
    "cache hits (%)": ("prefix_cache_hit_rate", 100),
}


@dataclass
class Row:
    cells: dict[str, str]
    # A share of the longest bar, and whether the row should catch the eye.
    bar: float | None = None
    is_flagged: bool = False


@dataclass
class Section:
    title: str
    note: str = ""
    charts: list[Chart] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """One in which nothing was measured is left out."""
        cells = (pair for row in self.rows for pair in row.cells.items())
        filled = {name for name, cell in cells if cell not in ("-", "")}
        return [name for name in self.rows[0].cells if name in filled] if self.rows else []

    @property
    def legend(self) -> dict[str, str]:
        """A name for each colour."""
        lines = [line for chart in self.charts for line in chart.lines]
        names = {"peer": "hosts", "straggler": "stragglers"}
        found = {line.colour: names.get(line.colour, line.name) for line in lines}
        return found if len({line.name for line in lines}) > 1 else {}


def sections(service: Fleetwide) -> list[Section]:
    parts = (_loadgen, _curve, _distributions, _telemetry, _hosts, _warm_up)
    return [section for part in parts if (section := part(service)).charts or section.rows]


def _lines(service: Fleetwide, points_of: Callable[[Measured], Sequence[Point]]) -> list[Line]:
    """Stragglers come last, and so are drawn on top."""
    lines = []
    for number, one in enumerate(service.everyone):
        colour = f"host-{number}"
        if len(service.everyone) > MAX_COLOURS:
            colour = "straggler" if one.host in service.stragglers else "peer"
        if points := points_of(one):
            lines.append(Line(one.host, points, colour))
    return sorted(lines, key=lambda line: line.colour == "straggler")


def _steps(service: Fleetwide, summary: Summary) -> list[Summary]:
    """The loads that a host was given, from the lightest up."""
    if service.is_server and summary.get("search"):
        return sorted(summary["search"], key=lambda entry: entry["request_rate"])
    return list(summary.get("sweep") or ([summary] if "completed" in summary else []))


def _loadgen(service: Fleetwide) -> Section:
    note = "Its figures beside ours, for the same requests. They are not MLPerf results."
    section = Section("LoadGen", note)
    for one in (one for one in service.hosts if "loadgen" in one.summary):
        test = one.summary["loadgen"]
        ours = "VALID" if test["valid"] else "not VALID"
        for by, figures, word in (
            ("LoadGen", test, test["result"]),
            ("inferfleet", one.summary, ours),
        ):
            cells = {
                "host": one.host,
                "counted by": by,
                "verdict": word,
                "requests/s": amount(figures.get("request_throughput")),
                "tokens/s": amount(figures.get("output_throughput")),
                **_latency_cells({key: figures.get(key) for key in test}),
            }
            section.rows.append(Row(cells, is_flagged=word != "VALID"))
    return section


def _curve(service: Fleetwide) -> Section:
    by_rate = service.is_server and any(one.summary.get("search") for one in service.hosts)
    step = "rate that was tried" if by_rate else "concurrency"
    section = Section(
        "Throughput against latency", f"A point for each {step}, a line for each host."
    )
    embeds = not any("median_ttft_ms" in one.summary for one in service.hosts)
    keys = ["median_e2el_ms", "p99_e2el_ms"] if embeds else ["p99_ttft_ms", "p99_tpot_ms"]
    for key in keys:
        which, name, _ = key.split("_")

        def points(one: Measured, key: str = key) -> list[Point]:
            return [(throughput(s), s[key]) for s in _steps(service, one.summary) if key in s]

        lines = _lines(service, points)
        if len(lines) == 1 and not by_rate:
            (one,) = (one for one in service.everyone if one.host == lines[0].name)
            steps = _steps(service, one.summary)
            labels = [str(s.get("max_concurrency", "")) for s in steps if key in s]
            lines = [Line(one.host, lines[0].points, lines[0].colour, labels)]
        limit = service.limits.get("tpot_ms" if name == "tpot" else "ttft_ms")
        title, levels = f"{_NAMES[name]}, {which} (ms)", {"limit": limit} if limit else {}
        if lines:
            section.charts.append(
                Chart(title, "tokens/s of a host", lines, levels=levels, has_dots=True)
            )
    if len(service.everyone) == 1:
        summary = service.everyone[0].summary
        steps, replicas = _steps(service, summary), summary.get("replicas", 1)
        section.rows = [_step_row(entry, replicas) for entry in steps if len(steps) > 1]
    return section


def _step_row(entry: Summary, replicas: int) -> Row:
    """Its rate is the host's, as the verdict's is."""
    rate = entry.get("request_rate")
    holds = {True: "yes", False: "no", None: "not judged"}[entry.get("holds")]
    cells = {
        "concurrency": str(entry.get("max_concurrency", "-")),
        "requests/s offered": amount(rate and rate * replicas),
        "tokens/s": amount(throughput(entry)),
        **_latency_cells(entry),
        "failed": str(entry["failed"] or "-"),
        "holds": holds if "holds" in entry else "-",
        "repeats": str(entry.get("repeated", "-")),
        "notes": _loadgen_note(entry["loadgen"]) if "loadgen" in entry else "",
    }
    return Row(cells, is_flagged=bool(entry["failed"]))


def _loadgen_note(test: Summary) -> str:
    return "LoadGen says VALID" if test["valid"] else complaint(test)


def _latency_cells(summary: Summary) -> dict[str, str]:
    return {name: amount(summary.get(key), "ms") for name, key in _LATENCY_COLUMNS.items()}


def _distributions(service: Fleetwide) -> Section:
    section = Section("Distributions", "Of the successful requests, pooled over all hosts.")
    for name, title in _NAMES.items():
        spread = service.tally and service.tally.spread(name)
        if not spread or f"median_{name}_ms" not in service.summary:
            continue
        if name != "itl":
            section.charts.append(histogram(title, spread, service.limits.get(f"{name}_ms")))
        percents = {"median": 50, "p90": 90, "p99": 99, "slowest": 100}
        cells = {key: amount(spread.percentile_ms(at), "ms") for key, at in percents.items()}
        mean = amount(spread.mean_ms, "ms")
        section.rows.append(Row({"": title, "samples": f"{len(spread):,}", "mean": mean, **cells}))
    return section


def _telemetry(service: Fleetwide) -> Section:
    section = Section("Telemetry", "A sample a second. What was not measured has no chart.")
    ticks = {one: _ticks(one) for one in service.everyone}
    readings: dict[str, Callable[[Tick], float | None]] = {
        "Power of a host's cards (W)": host_power,
        "Hottest card (°C)": lambda tick: _of(max, cards_in(tick), "temperature_c"),
        "Memory of the fullest card (MiB)": lambda tick: _of(max, cards_in(tick), "memory_mib"),
        "Cards that are throttled": lambda tick: _of(sum, cards_in(tick), "throttled"),
        "KV cache in use (share)": lambda tick: _of(max, _engines(tick), "kv_cache_usage"),
        "Requests running": lambda tick: _of(sum, _engines(tick), "running"),
        "Requests waiting": lambda tick: _of(sum, _engines(tick), "waiting"),
    }
    for title, read in readings.items():

        def points(one: Measured, read: Callable[[Tick], float | None] = read) -> list[Point]:
            values = ((moment, read(tick)) for moment, tick in ticks[one])
            return thinned([(moment, value) for moment, value in values if value is not None])

        lines = [line for line in _lines(service, points) if len(line.points) > 1]
        if any(value for line in lines for _, value in line.points):
            section.charts.append(Chart(title, "seconds", lines))
    return section


def _ticks(one: Measured) -> list[tuple[float, Tick]]:
    """Those from within a stage. At its edges the engine is idle."""
    stages: dict[int, dict[float, list[dict[str, Any]]]] = {}
    for rows in one.rows("telemetry.jsonl"):
        for row in rows:
            stages.setdefault(row["stage"], {}).setdefault(row["time"], []).append(row)
    ticks = [tick for stage in stages.values() for tick in sorted(stage.items())[1:-1]]
    return [(moment - ticks[0][0], tick) for moment, tick in ticks]


def _engines(tick: Tick) -> Iterator[Summary]:
    return (row.get("engine", {}) for row in tick)


def _of(pool: Callable[[list[float]], float], rows: Iterable[Summary], key: str) -> float | None:
    values = [row[key] for row in rows if key in row]
    return pool(values) if values else None


def _hosts(service: Fleetwide) -> Section:
    section = Section("Hosts", "The slowest first." if len(service.hosts) > 1 else "")
    tokens = priced_tokens(service.hosts or service.everyone)
    best = max((merit(one.summary) for one in service.hosts), default=0)
    for one in sorted(service.everyone, key=lambda one: one.has_figures and merit(one.summary)):
        summary, loss = one.summary, service.stragglers.get(one.host)
        telemetry = summary.get("telemetry") or summary.get("command", {}).get("telemetry", {})
        noise = margin(list(map(throughput, one.repeats))) if one.has_figures else None
        state = summary.get("state") or one.service.get("state")
        notes = [f"straggler, {loss:.0%} slower"] if loss else []
        if telemetry.get("throttled_cards") or telemetry.get("throttled_workers"):
            notes.append("throttled")
        if state not in (None, "serving", "done"):
            notes.append(str(state))
        cells = {
            "host": one.host,
            "requests/s held": amount(summary.get("sustained_rate")),
            "tokens/s": amount(throughput(summary)) if one.has_figures else "-",
            "±": "-" if noise is None else f"{noise:.1%}",
            **{name: cell for name, cell in _latency_cells(summary).items() if "p99" in name},
            "failed": str(summary.get("failed", "-")),
            **{
                name: amount(telemetry[key] * scale) if key in telemetry else "-"
                for name, (key, scale) in _TELEMETRY_COLUMNS.items()
            },
            f"cost of a million {tokens}": amount(cost_per_million([one])),
            "preempted": str(telemetry.get("preemptions", "-")),
            "notes": ", ".join(notes),
        }
        bar = merit(summary) / best if best and len(service.everyone) > 1 else None
        section.rows.append(Row(cells, bar, is_flagged=bool(notes or summary.get("failed"))))
    return section


def _warm_up(service: Fleetwide) -> Section:
    def rounds(one: Measured) -> list[Summary]:
        every = one.summary.get("warm_up", {}).get("rounds", [])
        return [entry for entry in every if "median_e2el_ms" in entry]

    note = "The warm-up's first round against its last, for the host in the middle."
    section = Section("Cold against warm", note if len(service.everyone) > 1 else "")
    warmed = [each for each in map(rounds, service.everyone) if len(each) > 1]
    for name in ("ttft", "tpot", "e2el"):
        key = f"median_{name}_ms"
        pairs = [(e[0][key], e[-1][key]) for e in warmed if e[0].get(key) and e[-1].get(key)]
        if pairs:
            cold, warm = map(statistics.median_high, zip(*pairs, strict=True))
            cells = {"cold": amount(cold, "ms"), "warm": amount(warm, "ms")}
            ratio = {"cold ÷ warm": f"{cold / warm:.2f}"}
            section.rows.append(Row({"": f"{_NAMES[name]}, median", **cells, **ratio}))
    if warmed:
        lines = _lines(
            service, lambda one: [(n, r["median_e2el_ms"]) for n, r in enumerate(rounds(one), 1)]
        )
        title = "Whole reply, median (ms)"
        section.charts.append(Chart(title, "round", lines, has_dots=True, counts_x=True))
    return section
