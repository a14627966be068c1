"""Writes results/RUN/. docs/results.md describes the files."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.probe.layout import read_json
from inferfleet.results.standing import Standing

RESULTS = Path("results")
RESULTS_FORMAT = 1
# Only these, and logs with plain names, are written, whatever a host sends.
REPLICA_FILES = ("engine.log", "launch.sh", "requests.jsonl")


def new_run_id() -> str:
    """Sorts by time, which `find_results` relies on."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def find_results(standing: Standing) -> Path | None:
    """The folder that already holds the results of this service's proof, if any does."""
    measured_in = standing.proof.get("run")
    runs = sorted(run for run in RESULTS.glob("*") if measured_in and run.name >= measured_in)
    for run in runs:
        with suppress(OSError):
            summary = read_json(run / standing.host / standing.service / "summary.json")
            if summary.get("measured_in") == measured_in:
                return run
    return None


def write_service(run: str, standing: Standing, replicas: Sequence[Mapping[str, Any]]) -> Path:
    folder = RESULTS / run / standing.host / standing.service
    with writing():
        _write_replicas(folder, replicas)
        # Last, because it marks the folder as complete.
        write_json(folder / "summary.json", _summary(standing))
    return RESULTS / run


def _write_replicas(folder: Path, replicas: Sequence[Mapping[str, Any]]) -> None:
    for replica, files in enumerate(replicas):
        for name in filter(files.__getitem__, REPLICA_FILES):
            _write(folder / f"replica-{replica}" / name, files[name])
        for name, text in files.get("logs", {}).items():
            if re.fullmatch(r"\w[\w.-]{0,99}", name):
                _write(folder / f"replica-{replica}" / "logs" / name, text)


def write_run(run: str, record: Mapping[str, Any]) -> None:
    with writing():
        write_json(RESULTS / run / "run.json", {"format": RESULTS_FORMAT, "run": run, **record})


def _summary(standing: Standing) -> dict[str, Any]:
    proof = standing.proof
    return {
        "format": RESULTS_FORMAT,
        "host": standing.host,
        "service": standing.service,
        "release": standing.release,
        "state": standing.state,
        "measured_in": proof.get("run"),
        "model_id": proof.get("dialect", {}).get("model"),
        "workload": proof.get("workload"),
        **({"gate": standing.gate} if standing.gate else {}),
        **standing.figures,
        **{key: proof[key] for key in ("answers", "samples", "warm_up") if key in proof},
    }


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    _write(path, json.dumps(data, indent=2, ensure_ascii=False) + "\n")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"cannot write {error.filename or RESULTS}: {error.strerror}. The results stay on the "
            "host: run again from a folder that you can write to."
        ) from None
