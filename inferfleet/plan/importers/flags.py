"""Parts an engine's arguments into flags and values, as its own parser would."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from inferfleet.engines import fastdeploy, llamacpp, sglang, tgi, vllm
from inferfleet.engines.flags import FlagHistory, FlagSet
from inferfleet.fleet.versions import parse_version

HISTORIES = {
    "fastdeploy": fastdeploy.FLAGS,
    "sglang": sglang.options.FLAGS,
    "tgi": tgi.FLAGS,
    "vllm": vllm.options.FLAGS,
}
# llama.cpp adds up what these are given.
_CUMULATIVE = ("--control-vector", "--lora", "--override-kv", "--override-tensor", "-ot")
_LEVEL = re.compile(r"-O\d")
_FLAG = re.compile(r"--?[A-Za-z]")


def read_flags(engine: str, argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags by their long names, and the words that belong to none."""
    history, words = HISTORIES.get(engine), list(argv)
    flags: dict[str, Any] = {}
    others = []
    while words:
        if not _FLAG.match(word := words.pop(0)):
            others.append(word)
            continue
        typed, equals, value = word.partition("=")
        flag = _long_name(history, typed)
        kind = _kind(history, flag) or ("repeated" if flag in _CUMULATIVE else None)
        is_negated = flag.startswith("--no-") and _kind(history, f"--{flag[5:]}") == "toggle"
        values = [value] if equals else []
        while words and not (equals or is_negated) and _takes(kind, values, words[0]):
            values.append(words.pop(0))
        if is_negated:
            flags[f"--{flag[5:]}"] = False
        elif kind == "repeated":
            flags[flag] = [*flags.get(flag, []), *values]
        elif kind in ("optional", "truth") and values and values[0].lower() in ("true", "false"):
            flags[flag] = values[0].lower() == "true"
        else:
            flags[flag] = values if values[1:] else values[0] if values else True
    return flags, others


def readable(value: Any) -> Any:
    """A number or a mapping as YAML's own, where it is spelled the same again at the launch."""
    if isinstance(value, list):
        return list(map(readable, value))
    with suppress(ValueError, TypeError, RecursionError):
        typed = json.loads(value)
        if isinstance(typed, dict) or (re.fullmatch(r"-?[\d.]+", value) and str(typed) == value):
            return typed
    return value


def fitting_release(engine: str, usual: str, flags: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The release that lacks the fewest flags, and those. `usual`, or the newest, wins a tie."""
    history = HISTORIES[engine]
    names = {flag.partition(".")[0] for flag in flags if not _LEVEL.fullmatch(flag)}
    for flag, value in flags.items():
        if _kind(history, flag) == "json" and isinstance(keys := readable(value), dict):
            names |= {f"{flag}.{key}" for key in keys}

    def lacking(release: str) -> list[str]:
        known = FlagSet(history, release)
        return sorted(name for name in names if not any(n in known for n in _names(history, name)))

    releases = {span.first for spans in history.spans.values() for span in spans}
    in_order = [usual, *sorted(releases, key=parse_version, reverse=True)]
    best = min(in_order, key=lambda release: len(lacking(release)))
    return best, lacking(best)


def usual_release(engine: str, kind: str) -> str:
    """What a fleet file with no version is checked against."""
    usual = {
        "fastdeploy": fastdeploy.DEFAULT_VERSION,
        "sglang": sglang.DEFAULT_VERSION,
        "tgi": tgi.DEFAULT_VERSION,
    }
    return usual.get(engine) or vllm.DEFAULT_VERSIONS[kind]


def _names(history: FlagHistory, flag: str) -> tuple[str, ...]:
    return next((names for names in history.synonyms if flag in names), (flag,))


def _long_name(history: FlagHistory | None, typed: str) -> str:
    name, dot, key = typed.partition(".")
    name = name.replace("_", "-")
    if not history:
        return f"--{llamacpp.LONG_NAMES[name[1:]]}" if name[1:] in llamacpp.LONG_NAMES else typed
    names = _names(history, name)
    if name not in history.spans or names[0] in history.reserved:
        # argparse takes the start of a flag for the flag.
        longer = [one for one in history.spans if one.startswith(name) and "." not in one]
        name = longer[0] if len(longer) == len(names) == 1 else names[0]
    return name + dot + key


def _kind(history: FlagHistory | None, flag: str) -> str | None:
    if not history or "." in flag:
        return "value" if history else None
    spans = (span for name in _names(history, flag) for span in history.spans.get(name, ()))
    latest = max(spans, key=lambda span: parse_version(span.first), default=None)
    return latest.kind if latest else "switch" if _LEVEL.fullmatch(flag) else None


def _takes(kind: str | None, values: Sequence[str], word: str) -> bool:
    if kind in ("switch", "toggle") or _FLAG.match(word):
        return False
    return not values or kind in ("list", None)
