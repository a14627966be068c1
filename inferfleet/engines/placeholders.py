"""Finds what a user's command or wrapper expects to have filled in, and nothing will."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from inferfleet.errors import SettingWarning
from inferfleet.fleet import Service

FILLED = ("port", "bind", "model", "card_share")
# Only with hosts_per_replica. Elsewhere these braces may be the program's own, as in log-{rank}.
FILLED_FOR_RANKS = ("rank", "hosts", "head")
# In `env` and `wrapper`, and nowhere else.
FILLED_PER_REPLICA = ("host", "replica")

_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)\b|\$\{(\w+)[^{}]*\}")
# Not a shell's ${name}, nor a template's {{name}}.
_PLACEHOLDER = re.compile(r"(?<![${])\{([A-Za-z][\w-]*)\}(?!\})")
_KEY_ADVICE = (
    "Have the server read the variable API_KEY, or one that env sets. If it takes the key only as "
    "a flag, which ps shows, write [sh, -c, 'exec PROGRAM --api-key \"$API_KEY\"']."
)


def filled(service: Service) -> tuple[str, ...]:
    return FILLED + (FILLED_FOR_RANKS if "hosts_per_replica" in service.model_fields_set else ())


def unfilled(service: Service) -> Iterator[SettingWarning]:
    for index, word in enumerate(service.command):
        for text in _in_word(word, service.command[:index], filled(service), _advice):
            yield ("command", index), text
    for flag, value in service.args.items():
        if isinstance(value, str) and value in ("$API_KEY", "${API_KEY}"):
            yield ("args", flag), f"no shell expands {value} here. {_KEY_ADVICE}"
        elif isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
            is_known = value[1:-1] in filled(service)
            advice = "Move the flag to command." if is_known else "Write the value."
            yield ("args", flag), f"nothing fills in {value} here. {advice}"


def unfilled_in_wrapper(service: Service) -> Iterator[SettingWarning]:
    # What is left of them once they are filled in.
    words = service.for_replica("host").wrapper
    for index, word in enumerate(words):
        for text in _in_word(word, words[:index], (), _wrapper_advice):
            yield ("wrapper", index), text


def _in_word(
    word: str, before: Sequence[str], known: Sequence[str], advise: Callable[[str], str]
) -> Iterator[str]:
    if _is_json(word):
        return
    for found in _VARIABLE.finditer(word):
        name = found[1] or found[2]
        if found[0] in (f"${{{one}}}" for one in known):
            yield f"{found[0]} leaves a $ before the value. Write {{{name}}}."
        elif not _is_script(word, before):
            advice = _KEY_ADVICE if name == "API_KEY" else advise(name)
            yield f"no shell expands {found[0]} here. {advice}"
    for found in _PLACEHOLDER.finditer(word):
        name = found[1]
        # Within longer text, other braces may be the program's own.
        is_meant = found[0] == word.rpartition("=")[2] or name in (*Service.model_fields, "replica")
        if name not in known and is_meant:
            advice = _KEY_ADVICE if name.lower() == "api_key" else advise(name)
            yield f"nothing fills in {found[0]}. {advice}"


def _advice(name: str) -> str:
    meant = {"host": "bind"}.get(name.lower(), name.lower())
    if meant in FILLED:
        return f'Write "{{{meant}}}".'
    if meant in FILLED_FOR_RANKS:
        return f'Write "{{{meant}}}", and set hosts_per_replica.'
    if meant == "replica":
        return 'Only env and wrapper have "{replica}". Pass it in a variable, or use "{port}".'
    return "Write the value itself: only {port}, {bind}, {model} and {card_share} are filled in."


def _wrapper_advice(name: str) -> str:
    meant = {"hostname": "host"}.get(name.lower(), name.lower())
    if meant in FILLED_PER_REPLICA:
        return f'Write "{{{meant}}}".'
    return "Write the value itself: only {host} and {replica} are filled in."


def _is_script(word: str, before: Sequence[str]) -> bool:
    """Whether it is the code that a shell, or another interpreter, is given by -c."""
    has_shell = any(PurePosixPath(one).name in _SHELLS for one in before)
    flags = (index for index, one in enumerate(before) if re.fullmatch(r"-[a-z]*c[a-z]*", one))
    # A shell's other options may come between -c and the code.
    follows = any(all(one.startswith("-") for one in before[index:]) for index in flags)
    return follows and (has_shell or (before[-1] == "-c" and " " in word))


def _is_json(word: str) -> bool:
    start = re.match(r"(?:-[\w.-]+=)?(?=[{\[])", word)
    try:
        return bool(start and json.loads(word[start.end() :]))
    except (ValueError, RecursionError):
        return False
