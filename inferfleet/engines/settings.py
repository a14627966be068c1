"""Lays the user's `args` and `env` over an engine's defaults."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from inferfleet.fleet import Service


def flag_words(flags: Mapping[str, Any], turn_off: Callable[[str], list[str]]) -> list[str]:
    """Spell flags for a command line. `turn_off` gives the engine's own words for `false`."""
    words: list[str] = []
    for flag, value in flags.items():
        if value is True:
            words.append(flag)
        elif value is False:
            words += turn_off(flag)
        elif value is not None:
            words += [flag, *map(as_word, value if isinstance(value, list) else [value])]
    return words


def as_word(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def plain_env(defaults: Mapping[str, str], service: Service) -> dict[str, str]:
    """The variables that may be written into a launch script, which leaves out the secrets."""
    layered = {**defaults, **service.env}
    return {name: value for name, value in layered.items() if isinstance(value, str)}
