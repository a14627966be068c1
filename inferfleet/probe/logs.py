"""Makes an engine's log fit to show: without secrets, and cut down to what explains a failure."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

FIRST_ERRORS = 6
LAST_LINES = 8
MAX_LINE = 400

_ERROR = re.compile(
    r"error|exception|fatal|panic|failed|cannot|can't|unable to|invalid|not found|no such file"
    r"|denied|out of memory|already in use",
    re.IGNORECASE,
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def mask(text: str, secrets: Iterable[str]) -> str:
    """Hide each line of each secret, also as JSON and Python would escape it."""
    lines = {line for secret in secrets for line in secret.splitlines() if line.strip()}
    escaped = {quote(line)[1:-1] for line in lines for quote in (json.dumps, repr)}
    for spelling in sorted(lines | escaped, key=len, reverse=True):
        text = text.replace(spelling, "***")
    return text


def telling_lines(log: str) -> list[str]:
    """The first errors, where the cause usually is, then the last lines; each line once."""
    cleaned = (_CONTROL.sub("", line).rstrip()[:MAX_LINE] for line in log.splitlines())
    lines = list(dict.fromkeys(filter(None, cleaned)))
    earlier, last = lines[:-LAST_LINES], lines[-LAST_LINES:]
    if len(earlier) <= FIRST_ERRORS:
        return lines
    errors = [line for line in earlier if _ERROR.search(line)]
    return [*errors[:FIRST_ERRORS], "...", *last]


def has_error(log: str) -> bool:
    return bool(_ERROR.search(log))
