"""Mistakes of typing and pasting in YAML, and what to say about each."""

import re

import yaml

from inferfleet.errors import KeyPath
from inferfleet.fleet.parsing.text import line_at

_INVISIBLE = "\xa0\u200b\u200e\u200f\u202f\u2060\u3000\ufeff"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"

# By PyYAML's words.
_CAUSES = {
    "character '\\t'": "YAML does not allow a tab here. Use spaces.",
    "character '@'": 'a value that starts with @ needs quotes, as in "@local".',
    "but got '['": 'a value with [ inside a list needs quotes, as in ["node[01-04]"].',
    "scanning an alias": 'a value that starts with * needs quotes, as in "*.json".',
    "unknown escape": "a backslash has a meaning inside double quotes. Use single quotes.",
    "expected a single document": "a second document starts here. Remove the --- line.",
    "mapping values are not allowed": (
        "this colon is out of place. Check the indentation, and that the key above has a colon "
        'and a space. A value that holds ": " needs quotes.'
    ),
}


def explain(error: yaml.MarkedYAMLError, text: str) -> str:
    """The line and the cause, without PyYAML's excerpt, which could quote a secret."""
    problem = error.problem or "not valid YAML"
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if pasted := re.search(r"^ *\xa0|:\xa0", text, re.MULTILINE):
        line = line_at(text, pasted.start())
        return f"{line}: this line has a no-break space, as web pages do. Use a plain space."
    if text.startswith("```"):
        return "1: this line is a code fence. Remove it, and the one that closes it."
    for words, cause in _CAUSES.items():
        if words in f"{error.context} {problem}":
            return f"{line}: {cause}"
    if error.context and error.context_mark:
        return f"{line}: {problem} ({error.context} on line {error.context_mark.line + 1})."
    return f"{line}: {problem}."


def warning_about(written: str, keys: KeyPath) -> str | None:
    """What is odd about a key or a value that is `written` without quotes."""
    if not written:
        is_setting = len(keys) > 3 and (keys[-2] in ("args", "env") or keys[-1] == "max_slowdown")
        advice = "Write its value, true for a switch, or null."
        return f"It is empty, which turns it off. {advice}" if is_setting else None
    if written.strip(_INVISIBLE) != written:
        return "It begins or ends with a no-break space or an invisible character. Retype it."
    if written[0] in _CURLY_QUOTES and written[-1] in _CURLY_QUOTES:
        return "Its curly quotes are part of the text. Use straight ones."
    return None
