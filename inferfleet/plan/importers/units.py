"""The command that a systemd unit starts."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from inferfleet.errors import Failure
from inferfleet.plan.importers.commands import Command, Notes, unknown

_READ = (
    *("Environment", "ExecStart", "WorkingDirectory", "Type", "Restart", "RestartSec"),
    *("StandardOutput", "StandardError", "SyslogIdentifier"),
)


def unit_commands(
    text: str, path: Path, given: Mapping[str, str], notes: Notes
) -> Iterator[Command]:
    settings, env, folder = list[tuple[str, str, list[str]]](), dict[str, str](), "/"
    for place, key, words in _service_section(text, path, given):
        # An empty setting clears the earlier ones.
        kept = [one for one in settings if words or one[1] != key]
        settings = [*kept, (place, key, words)]
    for place, key, words in settings:
        if key == "Environment":
            env |= dict(word.partition("=")[::2] for word in words)
        elif key == "WorkingDirectory":
            folder = " ".join(words).lstrip("-")
        elif key not in _READ:
            notes.add(place, f"{key} is not carried over.")

    def value(name: str) -> str:
        return given.get(name, env.get(name, unknown(name)))

    for place, key, words in settings:
        argv: list[str] = []
        for word in words if key == "ExecStart" else ():
            if re.fullmatch(r"\$\w+", word):
                argv += value(word[1:]).split()
            else:
                argv.append(
                    re.sub(r"\$\$|\$\{(\w+)\}", lambda at: value(at[1]) if at[1] else "$", word)
                )
        if argv:
            yield Command((argv[0].lstrip("-+!"), *argv[1:]), place, env, folder)


def _service_section(
    text: str, path: Path, given: Mapping[str, str]
) -> Iterator[tuple[str, str, list[str]]]:
    def specifier(found: re.Match[str]) -> str:
        name = {"h": "HOME", "i": "INSTANCE", "I": "INSTANCE"}.get(found[1], "")
        return "%" if found[1] == "%" else given.get(name, unknown(name))

    section = ""
    # A comment may stand between continued lines.
    text = re.sub(r"(?m)(?<=\\\n)(?:[ \t]*[#;].*\n)+", lambda at: "\\\n" * at[0].count("\n"), text)
    for found in re.finditer(r"(?m)^[ \t]*(?:\[(\w+)\]|(\w+) *=((?:.*\\\n)*.*))", text):
        section, place = found[1] or section, f"{path}:{text.count(chr(10), 0, found.start()) + 1}"
        if section == "Service" and found[2]:
            try:
                words = shlex.split(re.sub("%(.)", specifier, found[3].replace("\\\n", " ")))
            except ValueError:
                raise Failure(f"{place}: a quote is open here. Close it.") from None
            yield place, found[2], words
