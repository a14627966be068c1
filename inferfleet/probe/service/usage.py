"""Sums a shared gateway's access log. templates/shared-haproxy.cfg.j2 has the form of a line."""

from __future__ import annotations

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import Layout

# After journalctl's time, host and program.
_LINE = re.compile(
    r"(?P<time>\d+)\.\d+ \S+ \S+ request client=\S+ team=(?P<team>\S+) service=\S+ "
    r"model=(?P<model>\S+) route=\S+ status=(?P<status>-?\d+) ms=(?P<ms>-?\d+) "
    r"bytes=\d+ replica=\S+ end=(?P<end>\S+)$"
)
# HAProxy's marks for a request that the client has ended, and for one that ended as it should.
_CANCELLED, _WHOLE = "Cc", "-L"


def sum_usage(layout: Layout, name: str, since: int) -> dict[str, Any]:
    """`since` is a Unix time."""
    argv = ["journalctl", "--quiet", "--all", "--output=short-unix", f"--since=@{since}"]
    argv.append(f"--unit={layout.gateway(name).unit}")
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(argv, **options) as journal:  # type: ignore[call-overload]
        usage = sum_lines(journal.stdout)
    if journal.returncode:
        raise Failure(f"journalctl failed with status {journal.returncode}.")
    return usage


def sum_lines(lines: Iterable[str]) -> dict[str, Any]:
    sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    first = None
    for line in filter(None, map(_LINE.match, lines)):
        status, own = int(line["status"]), sums[line["team"], line["model"]]
        first = first or int(line["time"])
        has_failed = status >= 400 or line["end"][0] not in _WHOLE
        own["requests"] += 1
        own["limited"] += status == 429
        own["errors"] += has_failed and status != 429 and line["end"][0] not in _CANCELLED
        own["milliseconds"] += max(0, int(line["ms"]))
    rows = [
        {
            "team": None if team == "-" else team,
            "model": None if model == "-" else unquote(model),
            **own,
        }
        for (team, model), own in sums.items()
    ]
    return {"first": first, "rows": rows}
