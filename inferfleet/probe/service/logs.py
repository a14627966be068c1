"""Cuts an engine's log down to what explains a failure."""

from __future__ import annotations

import re
from collections.abc import Mapping

FIRST_ERRORS = 6
LAST_LINES = 8
MAX_LINE = 400

_ERROR = re.compile(
    r"error|exception|fatal|panic|failed|cannot|can't|unable to|invalid|not found|no such file"
    r"|denied|out of memory|already in use",
    re.IGNORECASE,
)
# A Python exception's own line, which says more than the frames and the echoes around it.
_EXCEPTION = re.compile(r"(?:^|[\s\]])([\w.]+(?:Error|Exception): .*)")
# Healthy engines mention errors at these levels.
_CHATTER = re.compile(r"(?:\([^)]*\) |\S+Z +)?(?:DEBUG|INFO|WARN|WARNING)\b")
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


def telling_lines(log: str) -> list[str]:
    """The first errors, where the cause usually is, then the last lines; each line once."""
    lines = _distinct_lines(log)
    earlier, last = lines[:-LAST_LINES], lines[-LAST_LINES:]
    if len(earlier) <= FIRST_ERRORS:
        return lines
    serious = [line for line in earlier if not _CHATTER.match(line)]
    raised = dict.fromkeys(match[1] for match in map(_EXCEPTION.search, serious) if match)
    errors = list(raised) or list(filter(_ERROR.search, serious))
    return [*errors[:FIRST_ERRORS], "...", *last]


def likely_cause(log: str, meanings: Mapping[str, str]) -> tuple[str, str] | None:
    """The meaning of the first pattern that the log matches, and the line that matches it."""
    lines = [line for line in _distinct_lines(log) if not _CHATTER.match(line)]
    found = ((text, x) for key, text in meanings.items() for x in lines if re.search(key, x))
    return next(found, None)


def has_error(log: str) -> bool:
    return any(_ERROR.search(line) and not _CHATTER.match(line) for line in _distinct_lines(log))


def _distinct_lines(log: str) -> list[str]:
    cleaned = (_CONTROL.sub("", line).rstrip()[:MAX_LINE] for line in log.splitlines())
    return list(dict.fromkeys(filter(None, cleaned)))
