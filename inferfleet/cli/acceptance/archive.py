"""Writes the one file of an acceptance run. All that goes into it is masked on the way."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from inferfleet.cli.acceptance.commands import Step
from inferfleet.cli.acceptance.fleet_copy import as_yaml
from inferfleet.cli.acceptance.secrets import secrets_of
from inferfleet.errors import Failure
from inferfleet.fleet.extends import read_fleet_document
from inferfleet.probe.files import read_json
from inferfleet.probe.masking import mask, masked_blocks
from inferfleet.results.terminal.table import failure_lines

_NOTICE = """
steps/ has each step's output, and results/ what the steps fetched. fleet.yaml is the fleet
file without its comments. These hold host names, logins, paths, prompts and answers.
Secrets are masked as ***.
"""


def write_archive(file: BinaryIO, fleet: Path, steps: Sequence[Step], runs: Sequence[Path]) -> str:
    """Return its summary."""
    secrets = secrets_of(fleet)
    summary = mask("\n".join([*_steps(steps), "", _versions(), *_hardware(runs), ""]), secrets)
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:

        def add(name: str, blocks: Iterable[bytes]) -> None:
            with archive.open(name, "w", force_zip64=True) as member:
                member.writelines(masked_blocks(blocks, secrets))

        add("summary.txt", [(summary + _NOTICE).encode(errors="replace")])
        add("fleet.yaml", [_fleet_text(fleet).encode()])
        for number, step in enumerate(steps, 1):
            if step.output:
                add(f"steps/{number:02}-{step.name.replace(' ', '-')}.txt", [step.output])
        for path in sorted(path for run in runs for path in run.rglob("*") if path.is_file()):
            with path.open("rb") as source:
                add(str(path), iter(partial(source.read, 1 << 20), b""))
    return summary


def _steps(steps: Sequence[Step]) -> Iterator[str]:
    for step in steps:
        time = "" if step.seconds is None else f"{step.seconds:,.0f} s"
        yield f"{step.name:<16}{step.outcome:<12}{time:>8}  {step.reason}".rstrip()


def _versions() -> str:
    ours = ", ".join(f"{name} {version(name)}" for name in ("inferfleet", "pyinfra"))
    return f"{ours}, Python {platform.python_version()}, on {platform.platform()}"


def _hardware(runs: Sequence[Path]) -> Iterable[str]:
    """As the newest run that reached each host has found it."""
    hosts = (pair for run in runs for pair in read_json(run / "run.json").get("hosts", {}).items())
    found = {host: _describe(record) for host, record in hosts if record["machine"]}
    return failure_lines(found) if found else ["The hardware is unknown: no step wrote results."]


def _describe(host: dict[str, Any]) -> str:
    # The cards as the vendor's tool lists them give way to the count.
    facts = {**host["machine"], "cards": None, **(host["hardware"] or {})}
    return ", ".join(f"{key} {value}" for key, value in facts.items() if value)


def _fleet_text(fleet: Path) -> str:
    """Written anew, as there is no telling what a comment, or a file that is not YAML, holds."""
    try:
        return as_yaml(read_fleet_document(fleet).data)
    except Failure:
        return "# Left out, because it cannot be read.\n"
