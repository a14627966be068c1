"""Finds the commands that start a server, behind whatever starts them in turn."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from inferfleet.errors import Failure
from inferfleet.plan.importers.commands import Command, Notes, path_from, shown, unknowns
from inferfleet.plan.importers.containers import Container, inside, is_container
from inferfleet.plan.importers.shell.script import commands_of
from inferfleet.probe.host.servers import engine_of

# They start the rest of their line, as the service's unit will. Each has its options with a value.
_STARTERS = {
    **dict.fromkeys(("command", "exec", "nohup", "setsid", "time"), ()),
    "env": ("-u", "--unset"),
    "sudo": ("-u", "-g"),
    "uv run": ("--with", "--python"),
    "conda run": ("-n", "--name", "-p", "--prefix"),
}
_WRAPPERS = ("chrt", "ionice", "nice", "numactl", "prlimit", "stdbuf", "taskset")
# They change nothing that a server could depend on.
_IDLE = "cat curl date disown echo exec printf sleep tail tee trap wait"
_SHELLS = ("bash", "dash", "sh", "zsh")


@dataclass(frozen=True)
class Server:
    engine: str
    # Its whole command, and how many of the words name the program.
    command: Command
    program: int
    container: Container | None = None
    wrapper: tuple[str, ...] = ()
    # The environment that was activated for it.
    runtime: str | None = None


def servers_in(commands: Iterable[Command], given: Mapping[str, str], notes: Notes) -> list[Server]:
    """Every other command gets a note."""
    found = [one for command in commands for one in _unwrapped(command, given, notes)]
    if not any(one.engine for one in found):
        found = _with_any_server(found)
    servers, runtime = [], None
    for one in found:
        argv, place = one.command.argv, one.command.place
        if one.engine:
            servers.append(replace(one, runtime=None if one.container else runtime))
        elif argv[0] in ("source", ".") and argv[-1].endswith("/bin/activate"):
            runtime = path_from(one.command.folder, argv[-1].removesuffix("/bin/activate"))
        elif argv[0] in ("source", "."):
            notes.add(place, "the file that it reads is not read. Add its variables to env.")
        elif argv[0].startswith("-"):
            flag = argv[0].partition("=")[0]
            notes.add(place, f"{flag} is left out, as the line above does not end in a backslash.")
        elif argv[0] not in _IDLE.split():
            # A word alone may be the value of a flag on the line above, such as a key.
            name = argv[0].partition("=")[0][:80] if argv[1:] or " " in argv[0] else "this command"
            notes.add(place, f"{name} is not carried over.")
    return servers


def _unwrapped(
    command: Command, given: Mapping[str, str], notes: Notes, container: Container | None = None
) -> Iterator[Server]:
    """One without an engine stands for any other command."""
    argv, env, wrapper = list(command.argv), dict(command.env), list[str]()
    while argv[1:]:
        name = posixpath.basename(argv[0])
        if starter := next((one for one in (name, f"{name} {argv[1]}") if one in _STARTERS), None):
            del argv[: len(starter.split())]
            if env and _hides_variables(starter, argv):
                notes.add(command.place, f"{starter} hides the variables, so they are left out.")
                env = {}
            while argv and re.match(r"-|\w+=", argv[0]):
                key, equals, value = argv.pop(0).partition("=")
                if not key.startswith("-"):
                    env[key] = value
                elif key in _STARTERS[starter] and not equals:
                    env.pop("".join(argv[:1]), None)
                    del argv[:1]
            if " " in starter:
                notes.add(command.place, f"{starter} is left out. Set runtime.path to its folder.")
        elif name in _WRAPPERS and (cut := _end_of_wrapper(argv)):
            wrapper, argv = [*wrapper, *argv[:cut]], argv[cut:]
        else:
            break
    command = replace(command, argv=tuple(argv), env=env)
    if not argv:
        return
    if is_container(argv) and not container:
        container, started = inside(command, given, notes)
        yield from _unwrapped(started, given, notes, container)
    elif posixpath.basename(argv[0]) in _SHELLS and (code := _code_in(argv)):
        for one in commands_of(
            argv[code], replace(command, argv=(*argv[code + 2 :],)), given, notes
        ):
            yield from _unwrapped(one, given, notes, container)
    else:
        engine, program = engine_of(argv) or ("", 0)
        yield Server(engine, command, program, container, tuple(wrapper))


def _hides_variables(starter: str, argv: Sequence[str]) -> bool:
    options = "".join(takewhile(lambda word: word.startswith("-"), argv))
    keeps = re.search("E|--preserve-env", options) or "run" in argv[:3]
    return not keeps if starter == "sudo" else starter == "env" and "-i" in options


def _end_of_wrapper(argv: Sequence[str]) -> int | None:
    """A starter after it may set variables, which are not the wrapper's."""
    start = _start_of_server(argv)
    return start and next((at for at in range(1, start) if argv[at] in _STARTERS), start)


def _start_of_server(argv: Sequence[str]) -> int | None:
    return next((at for at in range(1, len(argv)) if engine_of(argv[at:])), None)


def _code_in(argv: Sequence[str]) -> int | None:
    flags = (at for at, word in enumerate(argv[:-1]) if re.fullmatch(r"-[a-z]*c", word))
    return next((at + 1 for at in flags), None)


def _with_any_server(found: Sequence[Server]) -> list[Server]:
    """With no engine that inferfleet knows, a program that is given a port is taken for one."""
    for one in found:
        argv, place = one.command.argv, one.command.place
        if any(unknowns(argv[0])) and argv[1:]:
            name = unknowns(argv[0])[0]
            raise Failure(f"{place}: {shown(argv[0])} is unknown. Add --set {name}=VALUE.")
        if argv[0] not in _IDLE.split() and _start_of_server(" ".join(argv).split()):
            advice = "Import the server's own command, or use --running."
            raise Failure(
                f"{place}: a server that {shown(argv[0])} starts is not followed. {advice}"
            )
    return [
        replace(one, engine="command")
        if any(word.partition("=")[0] == "--port" for word in one.command.argv[1:])
        and " " not in one.command.argv[0]
        else one
        for one in found
    ]
