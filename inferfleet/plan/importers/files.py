"""The commands in a file, whether it is a script, a pasted command, a Compose file or a unit."""

import re
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.document import read_file
from inferfleet.fleet.parsing.text import line_at
from inferfleet.plan.importers.commands import Command, Notes, unknown
from inferfleet.plan.importers.compose import compose_commands
from inferfleet.plan.importers.shell.script import commands_of
from inferfleet.plan.importers.units import unit_commands

MAX_BYTES = 256 * 1024

# A file may depend on these without naming them.
_IMPLIED = ("HOME", "INSTANCE", "PWD", "SCRIPT", "WORKDIR")
_FENCE = re.compile(r"\s*(```|~~~)")
# The first command has a prompt.
_PROMPTED = re.compile(r"(\A|(```|~~~).*\n)([ \t]*(#.*)?\n)*[ \t]*\$ ")
_TYPESET = re.compile(r"(?<!\S)[\u2013\u2014]-?\w|(?<![^\s=])[\u2018\u201c]")


def commands_in(path: Path, given: Mapping[str, str], notes: Notes) -> list[Command]:
    """`given` are the values of `--set`."""
    if not path.exists():
        raise Failure(f"{path}: there is no such file. Save the command in a file, and name that.")
    text = read_file(path, "launch file", MAX_BYTES)
    names = re.findall(
        r"\w+", re.sub(r"<[\w ./-]+>", lambda at: re.sub("[ ./-]", "_", at[0]), text)
    )
    positions = list(takewhile(given.__contains__, map(str, count(1))))
    for name in sorted(set(given) - {*names, *_IMPLIED, *positions}):
        notes.add(str(path), f"--set {name} is not used. Check its spelling.")
    if re.search(r"(?m)^services:", text) and not re.search(r"\A#!|<<-? ?['\"]?\w", text):
        return list(compose_commands(path, given, notes))
    text = _as_typed(text, path, notes)
    if re.search(r"(?m)^\[Service\]", text):
        return list(unit_commands(text, path, given, notes))
    if found := re.search(r"(?m)^#SBATCH", text):
        notes.add(f"{path}:{line_at(text, found.start())}", "Slurm's options are not carried over.")
    arguments = tuple(given[name] for name in positions)
    start = Command(arguments, str(path), folder=given.get("PWD", unknown("PWD")))
    return commands_of(text, start, given, notes, has_lines=True)


def _as_typed(text: str, path: Path, notes: Notes) -> str:
    """Without what a page or a terminal has added. Each line keeps its number."""
    lines = text.replace("\xa0", " ").split("\n")
    is_code = not any(map(_FENCE.match, lines))
    prompt = r"\s*[$>] " if _PROMPTED.search(text) else "$^"
    for index, line in enumerate(lines):
        is_code ^= (is_fence := bool(_FENCE.match(line)))
        line = re.sub(f"^{prompt}", "", line) if is_code and not is_fence else ""
        if line.rstrip().endswith(" ```"):
            line, is_code = line.rstrip().removesuffix("```"), False
        if _TYPESET.search(line) and not re.match(r"\s*(#|echo|printf|Description)", line):
            cause = "there is a typographic dash or quote here."
            raise Failure(f"{path}:{index + 1}: {cause} Type a plain one in its place.")
        lines[index] = re.sub(r"(?<=\s)\\\s+(#.*)?$", r"\\", line)
        if lines[index] != line:
            cause = "a shell would end the command here, as something follows the backslash."
            notes.add(f"{path}:{index + 1}", f"{cause} It is read as going on.")
    return "\n".join(lines)
