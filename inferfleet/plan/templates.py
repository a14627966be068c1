"""Renders templates/. Shell quoting happens here, and nowhere else on the way to an engine."""

import shlex
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from inferfleet.resources import RESOURCES


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def _command_lines(argv: Sequence[str]) -> str:
    """A line for each flag, with its values."""
    lines: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("-"):
            lines.append([])
        lines[-1].append(word)
    return " \\\n    ".join(map(shlex.join, lines))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(RESOURCES / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["sh"] = lambda value: shlex.quote(str(value))
    environment.filters["mount"] = lambda path, mode: shlex.quote(f"{path}:{path}:{mode}")
    environment.filters["command_lines"] = _command_lines
    return environment
