"""Finds the logs that an engine writes for itself, and explains a failure from all of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from inferfleet.probe.layout import ServiceFolder
from inferfleet.probe.service.logs import has_error, likely_cause, telling_lines
from inferfleet.probe.service.supervisors import MAX_LOG_BYTES, engine_log, mask_secrets, tail

MAX_FILES = 40


def own_logs(service: ServiceFolder, replica: int) -> dict[str, str]:
    """The end of each, by its name, with secrets masked."""
    manifest, work = service.manifest(), service.work(replica)
    folder = work / (manifest.get("log_folder") or "")
    paths = [path for pattern in manifest.get("logs", []) for path in sorted(folder.glob(pattern))]
    # The engine makes these links, and we may be root.
    inside = [path for path in paths if path.is_file() and is_within(path, work)]
    logs = {path.name: mask_secrets(service, tail(path)) for path in inside[:MAX_FILES]}
    return {name: text[-MAX_LOG_BYTES:] for name, text in logs.items() if text}


def is_within(path: Path | str, folder: Path) -> bool:
    """Once all links are followed."""
    return Path(os.path.realpath(folder)) in Path(os.path.realpath(path)).parents


def explain(service: ServiceFolder, replica: int, what: str, meanings: Mapping[str, str]) -> str:
    """`meanings` has the engine's known failures, the likeliest causes first."""
    output, others = engine_log(service, replica), own_logs(service, replica)
    lines = [mask_secrets(service, what)]
    if cause := likely_cause("\n".join([output, *others.values()]), meanings):
        lines += [f"Likely cause: {cause[0]}", f"  {cause[1]}"]
    lines += ["From its log:", *_excerpt(output)]
    if name := next((name for name, text in others.items() if has_error(text)), None):
        lines += [f"From {name}:", *_excerpt(others[name])]
    return "\n".join(lines)


def _excerpt(log: str) -> list[str]:
    return [f"  {line}" for line in telling_lines(log) or ["(the log is empty)"]]
