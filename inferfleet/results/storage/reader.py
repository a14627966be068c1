"""Reads a run's folder, for its report or for a comparison."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.probe.llm.client import Record
from inferfleet.probe.records import is_worker
from inferfleet.probe.stats.tally import Tally
from inferfleet.results.storage.folder import RESULTS, RESULTS_FORMAT

MAX_JSON_BYTES = 64 << 20

_FIELDS = [part.name for part in fields(Record)]
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)


@dataclass(eq=False)
class Measured:
    """One service on one host."""

    host: str
    summary: dict[str, Any]
    folder: Path | None = None
    # What run.json says of the host, and of the service there.
    machine: dict[str, Any] = field(default_factory=dict)
    service: dict[str, Any] = field(default_factory=dict)

    @property
    def has_figures(self) -> bool:
        return "completed" in self.summary

    @property
    def host_count(self) -> int:
        """Of its replica, whose figures are all with the head."""
        return len(self.service["rank"]["hosts"]) if "rank" in self.service else 1

    @property
    def cost_per_hour(self) -> float | None:
        """Of all the hosts of its replica."""
        price: float | None = self.service.get("cost_per_hour", self.summary.get("cost_per_hour"))
        return price

    @property
    def repeats(self) -> list[dict[str, Any]]:
        return list(self.summary.get("repeats") or [self.summary])

    @cached_property
    def tallies(self) -> list[Tally]:
        """Those of `recorded`, if every record that the summary counts is there."""
        count = sum(tally.completed + tally.failed for tally in self.recorded)
        return self.recorded if count == self.summary.get("num_prompts") else []

    @cached_property
    def recorded(self) -> list[Tally]:
        """Of its records, one for each repeat."""
        stages: dict[int, Tally] = {}
        for rows in self.rows("requests.jsonl"):
            for row in rows:
                record = Record(**{key: row[key] for key in _FIELDS if key in row})
                stage = row.get("stage", 0)
                stages.setdefault(stage, Tally()).add(record, stage)
        return [stages[stage] for stage in sorted(stages)]

    @property
    def launch(self) -> str:
        with suppress(OSError):
            if self.folder:
                return (self.folder / "replica-0/launch.sh").read_text("utf-8", "replace")
        return ""

    def rows(self, name: str) -> Iterator[Iterator[dict[str, Any]]]:
        """Those of each replica's file."""
        return map(_rows, sorted(self.folder.glob(f"replica-*/{name}")) if self.folder else ())


@dataclass
class RunResults:
    folder: Path
    record: dict[str, Any]
    services: dict[str, list[Measured]]

    @property
    def name(self) -> str:
        return str(self.record.get("run", self.folder.name))


def pooled(hosts: Sequence[Measured]) -> Tally | None:
    """None if any host's records are missing: percentiles are never averaged."""
    if not hosts or not all(one.tallies for one in hosts):
        return None
    return Tally.of(tally for one in hosts for tally in one.tallies)


def find_run(given: str | None) -> Path:
    """A path, a run's name under results/, or by default the newest there."""
    if given is None:
        if not (runs := sorted(RESULTS.glob("*/run.json"))):
            raise Failure(f"There is no run under {RESULTS}/. Name the folder of one.")
        return runs[-1].parent
    path = next(filter(Path.exists, (Path(given), RESULTS / given)), None)
    if path is None:
        raise Failure(f"{given}: there is no such run. Name a folder under {RESULTS}/.")
    return path.parent if path.name in ("run.json", "report.html") else path


def read_run(path: Path) -> RunResults:
    """`path` is a run's folder, or one summary, such as `inferfleet load --json` prints."""
    with reading(path):
        if not path.is_dir():
            summary = _read_json(path)
            if "completed" not in summary:
                raise Failure(f"{path}: this is no summary of a benchmark. Name a run's folder.")
            measured = Measured(str(summary.get("host", path.stem)), summary)
            services = {summary.get("service", "load"): [measured]}
            return RunResults(path, {"run": path.name}, services)
        record = _read_json(path / "run.json")
        results = RunResults(path, record, {})
        for host, machine in record["hosts"].items():
            for name, service in machine["services"].items():
                folder = _folder_of(path, service.get("results"), host, name)
                summary = _read_json(folder / "summary.json") if folder else {}
                # A worker has no figures of its own, but may be where a gate has failed.
                if is_worker(service) and not machine.get("gate"):
                    continue
                measured = Measured(host, summary, folder, machine, service)
                results.services.setdefault(name, []).append(measured)
        return results


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Results come from hosts and from disks, so anything in them may have the wrong shape."""
    try:
        yield
    except _MISSHAPEN as error:
        cause = f"{type(error).__name__}: {str(error)[:100]}"
        raise Failure(f"{path}: the results are damaged ({cause}). Collect them again.") from None


def _folder_of(run: Path, holder: str | None, host: str, service: str) -> Path | None:
    """A host that the run had no need to touch has its results in an earlier one."""
    if not holder or any("/" in part or part == ".." for part in (holder, host, service)):
        return None
    folders = (base / host / service for base in (run, run.resolve().parent / holder))
    return next((folder for folder in folders if (folder / "summary.json").is_file()), None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JSON_BYTES + 1)
        if len(raw) > MAX_JSON_BYTES:
            raise Failure(f"{path}: it holds more than {MAX_JSON_BYTES >> 20} MiB. Is it a result?")
        # From bytes, which may have a byte-order mark or be UTF-16, as PowerShell writes them.
        data = json.loads(raw)
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}. Name a run's folder.") from None
    except (ValueError, RecursionError) as error:
        line = f":{error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise Failure(f"{path}{line}: this is not JSON. Name a run's folder.") from None
    if data.get("format", RESULTS_FORMAT) > RESULTS_FORMAT:
        raise Failure(f"{path}: format {data['format']} is of a newer inferfleet. Upgrade.")
    return dict(data)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A line that was still being written is passed over."""
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            if line.strip() and (line.endswith(b"\n") or line.endswith(b"}")):
                yield json.loads(line)
