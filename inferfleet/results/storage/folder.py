"""Writes results/RUN/. docs/reference/results.md describes the files."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from inferfleet.errors import Failure
from inferfleet.probe.files import NewerFormat, read_json
from inferfleet.results.control_codes import escaped
from inferfleet.results.service_result import ServiceResult

RESULTS = Path("results")
RESULTS_FORMAT = 1
REPORT = "report.html"


def new_run_id() -> str:
    """Sorts by time, which `find_results` relies on."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def find_results(result: ServiceResult) -> Path | None:
    """The folder that already holds the results of this service's proof, if any does."""
    measured_in = result.proof.get("run")
    runs = sorted(run for run in RESULTS.glob("*") if measured_in and run.name >= measured_in)
    for run in runs:
        with suppress(OSError, NewerFormat):
            summary = read_json(run / result.host / result.service / "summary.json")
            if summary.get("measured_in") == measured_in:
                return run
    return None


def earlier_folder(result: ServiceResult) -> Path | None:
    """The newest that has anything of this service, even if its run was cut short."""
    folders = (service_folder(run.name, result) for run in sorted(RESULTS.glob("*"))[::-1])
    return next(filter(os.path.isdir, folders), None)


def service_folder(run: str, result: ServiceResult) -> Path:
    return RESULTS / run / result.host / result.service


def write_run(folder: Path, record: Mapping[str, Any]) -> None:
    with writing():
        write_json(folder / "run.json", {"format": RESULTS_FORMAT, "run": folder.name, **record})


def write_summary(folder: Path, result: ServiceResult) -> None:
    """Write this last, because it marks the folder as complete."""
    with writing():
        write_json(folder / "summary.json", summary_of(result))


def summary_of(result: ServiceResult) -> dict[str, Any]:
    proof, figures = result.proof, result.figures
    dialect, ports = proof.get("dialect", {}), result.manifest.get("ports")
    if "warnings" in figures:
        figures["warnings"] = list(dict.fromkeys([*figures["warnings"], *proof.get("caveats", [])]))
    about = {
        "replicas": ports and len(ports),
        "api": dialect and _api(dialect),
        "request": dialect.get("extra"),
        "gate": result.gate,
    }
    kept = ("prompts", "command", "outcome", "samples", "quality", "warm_up")
    return {
        "format": RESULTS_FORMAT,
        "host": result.host,
        "service": result.service,
        "release": result.release,
        "state": result.state,
        "measured_in": proof.get("run"),
        "model_id": dialect.get("model"),
        "workload": proof.get("workload"),
        **{key: value for key, value in about.items() if value},
        **figures,
        **(
            {"answers": list(map(_without_messages, proof["answers"]))}
            if "answers" in proof
            else {}
        ),
        **{key: proof.get(key) for key in kept if key in proof},
    }


def _without_messages(check: Mapping[str, Any]) -> dict[str, Any]:
    """They may hold an image."""
    return {key: value for key, value in check.items() if key != "messages"}


def _api(dialect: Mapping[str, Any]) -> str:
    usual = dialect.get("api", "openai").replace("openai", "completions")
    return "chat" if dialect.get("chat") else str(usual)


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_text(path, escaped(json.dumps(data, indent=2, ensure_ascii=False)) + "\n")


def write_text(path: Path, text: str) -> None:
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
