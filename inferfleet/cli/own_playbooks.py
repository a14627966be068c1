"""Chooses between inferfleet's playbook and the one in a lab folder."""

import ast
import os
import shlex
from contextlib import suppress
from pathlib import Path

import click

from inferfleet.cli.options import (
    warn,
)
from inferfleet.errors import Failure
from inferfleet.resources import RESOURCES


def content_of(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""


def _edited_copy(name: str, fleet: str | None) -> Path | None:
    """A playbook of the lab folder that does something else than inferfleet's own."""
    # A lab folder has its fleet files at the top, or in inventories/.
    beside = Path(os.path.expanduser(fleet or os.environ.get("FLEET") or "")).parent
    folders = [Path(), beside.parent if beside.name == "inventories" else beside]
    ours = _statements((RESOURCES / "deploys" / f"{name}.py").read_bytes())
    for copy in (folder / "deploys" / f"{name}.py" for folder in folders):
        if b"inferfleet" in (text := content_of(copy)) and _statements(text) != ours:
            return copy
    return None


def _statements(source: bytes) -> list[str]:
    """Without comments and the docstring."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    return [ast.dump(node) for node in module.body[bool(ast.get_docstring(module)) :]]


def chosen_playbook(name: str, given: str | None, builtin: bool, fleet: str | None) -> Path:
    """Someone who has added a gate to their playbook must not think that it runs."""
    if given and builtin:
        raise click.UsageError("Give --playbook or --builtin, not both.")
    if given and not (given.endswith(".py") and os.path.isfile(given)):
        raise Failure(f"--playbook {given} is not a Python file. Paths start at {os.getcwd()}.")
    if given:
        return Path(given).absolute()
    if not builtin and (copy := _edited_copy(name, fleet)):
        choice = f"To run it, add --playbook {shlex.quote(str(copy))}. To skip it, add --builtin."
        if name == "serve":
            raise Failure(f"{copy} has been edited, and may have gates of its own. {choice}")
        warn(f"this runs inferfleet's own playbook, and {copy} differs from it. {choice}")
    return RESOURCES / "deploys" / f"{name}.py"
