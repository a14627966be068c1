"""Finds the lines of an engine's log that explain a failure."""

from __future__ import annotations

import re

FIRST_ERRORS = 6
LAST_LINES = 8
MAX_LINE = 400

_ERROR = re.compile(
    r"error|exception|fatal|panic|failed|cannot|can't|unable to|invalid|not found|no such file"
    r"|denied|out of memory|already in use",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def telling_lines(log: str) -> list[str]:
    """The first errors, where the cause usually is, then the last lines; each line once."""
    cleaned = (_CONTROL.sub("", line).rstrip()[:MAX_LINE] for line in log.splitlines())
    lines = list(dict.fromkeys(filter(None, cleaned)))
    earlier, last = lines[:-LAST_LINES], lines[-LAST_LINES:]
    if len(earlier) <= FIRST_ERRORS:
        return lines
    errors = [line for line in earlier if _ERROR.search(line)]
    return [*errors[:FIRST_ERRORS], "...", *last]
