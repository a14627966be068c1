"""Checks and spells flags for one release of an engine, from the tables in known_flags/.

A flag's kind says how it is written:

    switch    --flag, or nothing          value     --flag a; a list becomes a,b
    toggle    --flag, or --no-flag        list      --flag a b
    optional  --flag, or --flag false     repeated  --flag a --flag b
    truth     --flag true, --flag false   json      --flag '{...}', with known keys
"""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from inferfleet.engines.base import Placement
from inferfleet.engines.settings import Flags, as_word
from inferfleet.errors import SettingError, SettingWarning
from inferfleet.fleet import Service
from inferfleet.fleet.schema.values import one_or_many
from inferfleet.fleet.versions import Version, parse_version

_ON_OR_OFF = ("switch", "toggle", "optional", "truth")
# The suffixes of vendors' own builds. Any other marks a fork or a build from a branch.
_RELEASE = re.compile(r"v?[\d.]+(post\d+)?(\+(cpu|cu\d+|empty))?")
_LET_THROUGH = "For a fork or a plug-in that has it, set allow_unknown_flags: true."


@dataclass(frozen=True)
class _Span:
    spelling: str
    kind: str
    first: str
    gone: str | None = None

    def covers(self, version: Version) -> bool:
        started = parse_version(self.first) <= version
        return started and not (self.gone and parse_version(self.gone) <= version)


@dataclass(frozen=True)
class FlagHistory:
    engine: str
    oldest: str
    # The newest series that was read, such as 0.35.
    newest: str
    # Flags that the user may not give, each with what to do instead.
    reserved: Mapping[str, str]
    # Names of one flag in different releases, and short names.
    synonyms: tuple[tuple[str, ...], ...] = ()
    # What has taken the place of flags that are gone.
    successors: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def spans(self) -> dict[str, list[_Span]]:
        table = Path(__file__).with_name("known_flags") / f"{self.engine.lower()}.txt"
        spans: dict[str, list[_Span]] = {}
        for line in table.read_text().splitlines():
            if not line.startswith("#"):
                span = _Span(*line.split())
                flag, dot, key = span.spelling.partition(".")
                spans.setdefault(flag.replace("_", "-") + dot + key, []).append(span)
        return spans

    def at(self, service: Service, placement: Placement, default: str) -> "FlagSet":
        """For the release that the host has, else the one that the fleet file names."""
        installed = placement.installed and placement.installed.version
        release = installed or service.runtime.version or default
        flags = FlagSet(self, release, service.allow_unknown_flags)
        if flags.version < parse_version(self.oldest):
            message = f"{flags.title} is not supported. Name {self.oldest} or newer."
            raise SettingError(message, "runtime", "version")
        return flags


@dataclass(frozen=True)
class FlagSet:
    history: FlagHistory
    release: str
    allows_unknown: bool = False

    @cached_property
    def version(self) -> Version:
        return (*parse_version(self.release), 0, 0, 0)[:3]

    @property
    def title(self) -> str:
        return f"{self.history.engine} {self.release}"

    @property
    def was_read(self) -> bool:
        is_newer = self.version[:2] > parse_version(self.history.newest)
        return bool(_RELEASE.fullmatch(self.release)) and not is_newer

    def __contains__(self, flag: str) -> bool:
        return self._span(flag) is not None

    def read(self, service: Service) -> dict[str, Any]:
        """The user's `args`, under the names that this release has for them."""
        flags: dict[str, Any] = {}
        faults = []
        for given, value in service.args.items():
            try:
                flag, value = self._translate(*_undotted(given, value))
                value = value if value is None else self._checked(flag, value)
                flags[flag] = _joined(flag, flags[flag], value) if flag in flags else value
            except SettingError as error:
                faults.append(SettingError(str(error), "args", given, *error.keys))
        if faults:
            faults[0].others = faults[1:]
            raise faults[0]
        return flags

    def words(self, flags: Flags) -> list[str]:
        return [word for flag, value in flags.items() for word in self._words(flag, value)]

    def warnings(self, flags: Flags) -> Iterator[SettingWarning]:
        """What `read` let through without knowing it."""
        unread = "" if self.was_read else ", whose source was not read"
        advice = f"not known in {self.title}{unread}. It is passed on as it is."
        for flag, value in flags.items():
            if value is not None and flag not in self:
                yield ("args", flag), advice
            elif self._kind(flag) == "json" and value:
                yield from ((("args", flag, k), advice) for k in value if f"{flag}.{k}" not in self)

    def _span(self, flag: str) -> _Span | None:
        return next((s for s in self.history.spans.get(flag, ()) if s.covers(self.version)), None)

    def _kind(self, flag: str) -> str | None:
        span = self._span(flag)
        return span.kind if span else None

    def _translate(self, given: str, value: Any) -> tuple[str, Any]:
        names = next((names for names in self.history.synonyms if given in names), (given,))
        spellings = [(name, value) for name in names]
        if isinstance(value, bool):
            spellings += [(name, not value) for name in _opposites(given)]
        for flag, meant in spellings:
            if flag in self.history.reserved:
                raise SettingError(self.history.reserved[flag])
            if flag in self:
                return flag, meant
        if value is not None:
            self._refuse_unknown(given)
        return given, value

    def _refuse_unknown(self, name: str, *keys: str) -> None:
        """`name` is a flag, or a flag, a dot and one of its keys."""
        # Parsers take the start of a flag for the flag.
        meant = [flag for flag in self.history.reserved if flag.startswith(name)]
        if meant and len(name) > len("--a") and name not in self.history.spans:
            raise SettingError(f"this stands for {meant[0]}: {self.history.reserved[meant[0]]}")
        if not self.allows_unknown and (fault := self._fault(name)):
            raise SettingError(f"{fault} {_LET_THROUGH}", *keys)

    def _fault(self, name: str) -> str | None:
        spans = self.history.spans.get(name, [])
        if gone := [s.gone for s in spans if s.gone and parse_version(s.gone) <= self.version]:
            instead = self.history.successors.get(name, "Remove it")
            message = f"gone since {self.history.engine} {gone[-1]}. {instead}"
            return f"{message}, or name an older runtime.version."
        if not self.was_read:
            return None
        if not name.startswith("--"):
            return "this short name is not known here. Write the flag's long name."
        if spans:
            return f"{self.title} does not have this; it came in {spans[-1].first}. Remove it."
        return f"{self.title} does not have this. {self._nearest(name)}"

    def _nearest(self, name: str) -> str:
        parent, _, own = name.rpartition(".")
        relatives = (known.rpartition(".") for known in self.history.spans if known in self)
        choices = [last.lstrip("-") for above, _, last in relatives if above == parent]
        if nearest := difflib.get_close_matches(own.lstrip("-").lower(), choices, n=1, cutoff=0.7):
            return f'Did you mean "{nearest[0]}"?'
        if parent:
            return f"Choose from: {', '.join(choices)}."
        return "Check its spelling."

    def _checked(self, flag: str, value: Any) -> Any:
        kind = self._kind(flag)
        if kind in _ON_OR_OFF and not isinstance(value, bool):
            raise SettingError("this is a switch. Write a bare true or false.")
        if kind and kind not in _ON_OR_OFF and value is True:
            raise SettingError("this flag takes a value. Write the value in place of true.")
        if kind != "json" or value is False:
            return value
        mapping = as_mapping(value)
        for key, item in mapping.items():
            if f"{flag}.{key}" not in self:
                self._refuse_unknown(f"{flag}.{key}", key)
            if self._kind(f"{flag}.{key}") == "truth" and not isinstance(item, bool | None):
                raise SettingError("write a bare true or false.", key)
        return mapping

    def _words(self, flag: str, value: Any) -> list[str]:
        span = self._span(flag) or _Span(flag, "list", self.release)
        flag, kind = span.spelling, span.kind
        if value is None:
            return []
        if kind == "truth" or (kind == "optional" and value is False):
            return [flag, as_word(value)]
        if value is False:
            return [f"--no-{flag[2:]}"] if kind == "toggle" else []
        if value is True:
            return [flag]
        items = [as_word(item) for item in one_or_many(value)]
        if kind == "repeated":
            return [word for item in items for word in (flag, item)]
        return [flag, *items] if kind == "list" else [flag, ",".join(items)]


def _undotted(given: str, value: Any) -> tuple[str, Any]:
    """`--flag.key.inner_key value` is vLLM's way to write one entry of a flag's JSON."""
    flag, *keys = given.split(".")
    if not all(keys):
        raise SettingError(f"write {flag.lstrip('-')}: {{key: value}}.")
    if given.endswith("+"):
        # Its way to write a list of texts.
        keys[-1], value = keys[-1][:-1], value.split(",") if isinstance(value, str) else value
    elif keys:
        value = _typed(value)
    for key in reversed(keys):
        value = {key.replace("-", "_"): value}
    return flag, value


def _typed(value: Any) -> Any:
    """A word on a command line is text, but in JSON 3 is a number."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _joined(name: str, first: Any, second: Any) -> dict[str, Any]:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise SettingError(f"{name} is given twice, under two names. Keep one.")
    shared = (key for key in first if key in second)
    return first | second | {k: _joined(f"{name}.{k}", first[k], second[k]) for k in shared}


def _opposites(flag: str) -> list[str]:
    pairs = [("--no-", "--"), ("--disable-", "--enable-"), ("--enable-", "--disable-")]
    return [new + flag.removeprefix(old) for old, new in pairs if flag.startswith(old)]


def as_mapping(value: Any) -> dict[str, Any]:
    """A mapping, or JSON in quotes as it is pasted from a launch script."""
    try:
        mapping = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise SettingError(f"this is not JSON ({error}). Write {{key: value}}.") from None
    if not isinstance(mapping, dict):
        raise SettingError("expected a mapping. Write {key: value}.")
    return mapping
