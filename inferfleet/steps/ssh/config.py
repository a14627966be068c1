"""Reads ssh_config as OpenSSH does. tests/unit/steps/test_ssh.py holds it to `ssh -G`.

That command may be missing, and costs a process for each host. paramiko's reader differs from it
in Include, in Match, in tokens, and in which of ProxyJump and ProxyCommand counts.
"""

import getpass
import glob
import os
import re
import socket
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path

from pyinfra import logger

from inferfleet.errors import Failure

USER_CONFIG, SYSTEM_CONFIG = "~/.ssh/config", "/etc/ssh/ssh_config"
MAX_DEPTH = 16

_SETTING = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(\S.*?)\s*")
_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
_WORD = re.compile(rf"""(?:{_QUOTED}|\\.|[^\s"'])+|\S""")
_REPEATED = ("identityfile", "certificatefile")


@dataclass(frozen=True)
class Line:
    keyword: str
    text: str
    place: str

    @cached_property
    def words(self) -> list[str]:
        words = list(takewhile(lambda word: word[0] != "#", _WORD.findall(self.text)))
        if not words or {'"', "'"} & set(words):
            raise self.fault("the value is missing, or a quote is not closed. Correct it.")
        return list(map(_unquote, words))

    def fault(self, message: str) -> Failure:
        return Failure(f"{self.place}: {message}")


class Settings:
    """What applies to `name`. A `user` or `port` comes first, as on ssh's command line."""

    def __init__(
        self, name: str, user: str | None = None, port: int | None = None, file: str | None = None
    ) -> None:
        self.name, self._user, self._port = name, user, port
        self._lines: dict[str, list[Line]] = {}
        # The host's final name, once there is a second reading for it.
        self._final: str | None = None
        self._wants_final = False
        self._apply_all(file)
        if self._wants_final or self.is_on("canonicalizehostname"):
            self._final = self._canonical_name()
            self._apply_all(file)

    def lines(self, keyword: str) -> list[Line]:
        return self._lines.get(keyword, [])

    def words(self, keyword: str) -> list[str]:
        return [word for line in self.lines(keyword) for word in line.words]

    def get(self, keyword: str, default: str = "") -> str:
        return next(iter(self.words(keyword)), default)

    def is_on(self, keyword: str) -> bool:
        return self.get(keyword).lower() in ("yes", "true", "always")

    def paths(self, keyword: str) -> tuple[str, ...]:
        def variable(found: re.Match[str]) -> str:
            return os.environ.get(found[1], found[0])

        words = (re.sub(r"\$\{(\w+)\}", variable, self.expand(w)) for w in self.words(keyword))
        return tuple(os.path.expanduser(word) for word in words if word.lower() != "none")

    @property
    def hostname(self) -> str:
        return self._final or _fill(self.get("hostname", "%h"), {"h": self.name})

    @property
    def address(self) -> str:
        # The zone of an IPv6 address is an interface, whose name has its case.
        return self.hostname if ":" in self.hostname else self.hostname.lower()

    @property
    def user(self) -> str:
        return self._user or self.get("user") or _local_user()

    @property
    def port(self) -> int:
        port = str(self._port or self.get("port", "22"))
        if not self._port and not (port.isdecimal() and 0 < int(port) < 65536):
            raise self.lines("port")[0].fault(f'"{port}" is no port. Write 1 to 65535.')
        return int(port)

    @property
    def proxy(self) -> Line | None:
        """The first ProxyJump or ProxyCommand, but `ProxyJump none` gives way to a command."""
        for line in (lines[0] for lines in self._lines.values()):
            if line.keyword in ("proxyjump", "proxycommand"):
                if line.text.split()[0].lower() != "none":
                    return line
                if line.keyword == "proxycommand":
                    break
        return None

    def expand(self, text: str) -> str:
        if "%" not in text:
            return text
        here = socket.gethostname()
        tokens = {"h": self.address, "n": self.name, "p": self.port, "r": self.user}
        tokens |= {"d": Path.home(), "i": os.getuid(), "u": _local_user()}
        tokens |= {"k": self.get("hostkeyalias", self.name), "l": here, "L": here.split(".")[0]}
        return _fill(text, tokens)

    def _apply_all(self, file: str | None) -> None:
        self._apply(os.path.expanduser(file or USER_CONFIG), os.path.expanduser("~/.ssh"))
        if not file:
            self._apply(SYSTEM_CONFIG, os.path.dirname(SYSTEM_CONFIG))

    def _apply(self, file: str, folder: str, depth: int = 0) -> None:
        for condition, lines in _blocks(file):
            if condition and not self._holds(condition):
                continue
            for line in lines:
                if line.keyword == "include":
                    if depth == MAX_DEPTH:
                        raise line.fault("these files include each other. Remove an Include.")
                    for pattern in line.words:
                        for other in _found(folder, self.expand(pattern)):
                            self._apply(other, folder, depth + 1)
                    continue
                known = self._lines.setdefault(line.keyword, [])
                if not known or (line.keyword in _REPEATED and line not in known):
                    known.append(line)

    def _holds(self, condition: Line) -> bool:
        if condition.keyword == "host":
            return matches(self.address if self._final else self.name, condition.words)
        criteria = list(_criteria(condition))
        self._wants_final |= any(kind == "final" for kind, _, _ in criteria)
        return all(self._meets(kind, value, condition) is want for kind, value, want in criteria)

    def _meets(self, kind: str, value: str, line: Line) -> bool | None:
        match kind:
            case "all":
                return True
            case "canonical" | "final":
                return self._final is not None
            case "exec":
                return _succeeds(self.expand(value))
            case "host" | "originalhost":
                name = self.address if kind == "host" else self.name
                return matches(name.lower(), value.lower().split(","))
            case "user" | "localuser":
                return matches(self.user if kind == "user" else _local_user(), value.split(","))
            case "tagged":
                return matches(self.get("tag"), value.split(","))
        _warn_once(f"{line.place}: Match {kind} is not supported, so this block is left out.")
        return None

    def _canonical_name(self) -> str:
        name, dots = self.hostname, self.get("canonicalizemaxdots", "1")
        when = self.get("canonicalizehostname").lower()
        applies = when == "always" or (when in ("yes", "true") and not self.proxy)
        if applies and dots.isdecimal() and name.count(".") <= int(dots):
            for domain in self.words("canonicaldomains"):
                with suppress(OSError, UnicodeError):
                    socket.getaddrinfo(f"{name}.{domain}.", None)
                    return f"{name}.{domain}"
        return name


settings_for = cache(Settings)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether `name` fits one of OpenSSH's patterns, and none of those that start with "!"."""

    def fits(pattern: str) -> bool:
        # Only * and ? are wildcards: brackets enclose an address that has a port.
        is_wild = "*" in pattern or "?" in pattern
        return fnmatchcase(name, pattern.replace("[", "[[]")) if is_wild else name == pattern

    fitting = [pattern for pattern in patterns if fits(pattern.removeprefix("!"))]
    return bool(fitting) and not any(pattern.startswith("!") for pattern in fitting)


def shell_argv(command: str) -> list[str]:
    return [os.environ.get("SHELL") or "/bin/sh", "-c", command]


@cache
def _blocks(file: str) -> list[tuple[Line | None, list[Line]]]:
    """Each Host or Match line with the lines below it, after those that have none above them."""
    try:
        text = Path(file).read_text(errors="replace") if os.path.isfile(file) else ""
    except OSError as error:
        # As ssh does, for the system's files may be closed to this user.
        _warn_once(f"{file} is left out: {error.strerror}.")
        text = ""
    blocks: list[tuple[Line | None, list[Line]]] = [(None, [])]
    for number, written in enumerate(text.splitlines(), 1):
        if setting := _SETTING.fullmatch(written):
            line = Line(setting[1].lower(), setting[2], f"{file}:{number}")
            if line.keyword in ("host", "match"):
                blocks.append((line, []))
            else:
                blocks[-1][1].append(line)
        elif written.strip()[:1] not in ("", "#"):
            raise Failure(f"{file}:{number}: this is no setting. Write a keyword and its value.")
    return blocks


def _criteria(line: Line) -> Iterator[tuple[str, str, bool]]:
    """Of a Match line: what is asked, of which value, and the answer that is wanted."""
    words = iter(line.words)
    for word in words:
        kind, _, value = word.removeprefix("!").partition("=")
        kind = kind.lower()
        if kind not in ("all", "canonical", "final") and not (value := value or next(words, "")):
            raise line.fault(f"Match {kind} has no value. Add one.")
        yield kind, value, not word.startswith("!")


def _unquote(word: str) -> str:
    def inside(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"""\\(["'\\])""", r"\1", found[0][1:-1])

    return re.sub(rf"""\\(["'\\ ])|{_QUOTED}""", inside, word)


def _fill(text: str, tokens: dict[str, object]) -> str:
    tokens = {"%": "%", **tokens}
    return re.sub("%(.)", lambda found: str(tokens.get(found[1], found[0])), text)


def _local_user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())


@cache
def _found(folder: str, pattern: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), os.path.expanduser(pattern))))


@cache
def _succeeds(command: str) -> bool:
    quiet = subprocess.DEVNULL
    try:
        return subprocess.call(shell_argv(command), stdin=quiet, stdout=quiet) == 0
    except OSError as error:
        raise Failure(f"Match exec cannot be run: {error}. Correct SHELL.") from None


@cache
def _warn_once(text: str) -> None:
    logger.warning(text)
