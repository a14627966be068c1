"""The services for servers that are up, as probe/host/servers.py has described them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from inferfleet.errors import Failure
from inferfleet.fleet.parsing.volumes import Volume
from inferfleet.plan.importers.commands import Command, Notes
from inferfleet.plan.importers.containers import Container
from inferfleet.plan.importers.fleets import Imported
from inferfleet.plan.importers.servers import Server
from inferfleet.plan.importers.services import service_of
from inferfleet.probe.host.servers import HIDDEN, engine_of

# What a login, a terminal, systemd or a container engine gives every process.
_SURROUNDINGS = re.compile(
    r"(SSH|SUDO|LC|LESS|TMUX|TERM|CONDA|_CE|DBUS|BASH|VSCODE|SYSTEMD|MEMORY_PRESSURE|VIRTUAL_ENV)\w*"
    r"|_|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|PWD|OLDPWD|PATH|LANG|LANGUAGE|LS_COLORS|COLORTERM|PS1"
    r"|HOSTNAME|DISPLAY|EDITOR|PAGER|STY|WINDOW|MOTD_SHOWN|INVOCATION_ID|JOURNAL_STREAM|container"
    r"|XDG_(?!CACHE_HOME)\w*|.*\W.*"
)


def from_hosts(
    kinds: Mapping[str, str], servers: Mapping[str, Sequence[Mapping[str, Any]]], notes: Notes
) -> tuple[list[Imported], str]:
    """From each host's kind of accelerator, and its servers. Returns the kind too."""
    kind, *others = dict.fromkeys(kinds.values())
    if others:
        listed = ", ".join(map(" has ".join, kinds.items()))
        raise Failure(f"The hosts' GPUs differ: {listed}. Import one kind at a time.")
    if not any(servers.values()):
        raise Failure(f"No server was found on {', '.join(kinds)}. Import its script instead.")
    for host in (host for host in kinds if not servers[host]):
        notes.add(host, "no server was found, so it has no service.")
    return [_from_process(host, one, kind, notes) for host in kinds for one in servers[host]], kind


def _from_process(host: str, facts: Mapping[str, Any], kind: str, notes: Notes) -> Imported:
    contained = facts.get("container")
    if facts.get("is_unreadable") or (contained and "name" not in contained):
        raise Failure(f"{host}: a server cannot be read with this login. Use one that has sudo.")
    env = {name: text for name, text in facts["env"].items() if not _SURROUNDINGS.fullmatch(name)}
    argv = (facts["program"] or facts["argv"][0], *facts["argv"][1:])
    engine, program = engine_of(argv) or ("", 0)
    container = contained and _container(contained)
    server = Server(engine, Command(argv, host, env, facts["folder"]), program, container)
    service = service_of(server, kind, facts["version"], notes)
    if facts["is_pinned"]:
        notes.add(host, "it is held to some of the CPUs. To keep that, add a wrapper.")
    service["rollout"] = _takeover(facts, env)
    if "restores" not in service["rollout"]:
        cause = "its container is removed when it stops" if container else "it has a secret"
        notes.add(host, f"as {cause}, write rollout.restores yourself.")
    return Imported(service, host, [host])


def _container(facts: Mapping[str, Any]) -> Container:
    volumes = [Volume(at, to, "rw" if writes else "ro") for at, to, writes in facts["mounts"]]
    ports = {
        inner.partition("/")[0]: (outer[0]["HostIp"] or "0.0.0.0", outer[0]["HostPort"])
        for inner, outer in facts["ports"].items()
        if outer
    }
    cards = ",".join(facts["cards"])
    return Container(facts["image"], facts["name"], volumes, ports, cards, facts["shares_network"])


def _takeover(facts: Mapping[str, Any], env: Mapping[str, str]) -> dict[str, str]:
    if container := facts["container"]:
        tool, name = container["tool"], shlex.quote(container["name"])
        again = {} if container["is_removed"] else {"restores": f"{tool} start {name}"}
        return {"replaces": f"{tool} stop {name}", **again}
    if unit := facts["unit"]:
        # Left enabled, it would take the cards again at the next boot.
        verbs = ("disable --now", "enable --now") if unit["is_enabled"] else ("stop", "start")
        stop, start = (f"systemctl {verb} {shlex.quote(unit['name'])}" for verb in verbs)
        return {"replaces": stop, "restores": start}
    argv = facts["argv"]
    stop = f"pkill -f {shlex.quote(_pattern(argv))}"
    if any(HIDDEN in word for word in (*argv, *env.values())):
        return {"replaces": stop}
    user = ["runuser", "-u", facts["user"], "--"] if facts["user"] else []
    variables = ["env", *map("=".join, env.items())] if env else []
    start = shlex.join([*user, *variables, facts["program"] or argv[0], *argv[1:]])
    return {"replaces": stop, "restores": f"cd {shlex.quote(facts['folder'])} && {start} &"}


def _pattern(argv: list[str]) -> str:
    """It matches this server and no other, also once `restores` has started it by its path."""

    def literal(words: list[str]) -> str:
        parts = " ".join(words).split(HIDDEN)
        return ".*".join(re.sub(r"[][\\.^$*+?(){}|]", r"\\\g<0>", part) for part in parts)

    program = literal([argv[0].rpartition("/")[2]])
    if port := re.search(r"--port[ =]\d+", " ".join(argv)):
        return f"^[^ ]*{program} (.* )?{port[0]}( |$)"
    return f"^[^ ]*{program} {literal(argv[1:])}$"
