"""Which hosts a run connects to, by --limit, --exclude, --service and the fleet file's `out`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from inferfleet.errors import Failure, suggest
from inferfleet.fleet import Fleet, Group
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.plan.rollout.waves import connected
from inferfleet.steps.context.config import data_of, services_of

# The group of the hosts that --limit names, and that have left the fleet file.
RETIRED = "retired:hosts"
# These only read, and need no other host of a replica.
_BY_HOST = {"collect.py", "follow_logs.py", "history.py", "usage.py"}


@dataclass(frozen=True)
class Selection:
    hosts: list[str]
    # Those that are kept from pyinfra, which would connect to them.
    hidden: set[str]
    out: dict[str, str]
    # For --limit and --exclude: the hosts that follow, as they share a replica with one it names.
    partners: dict[str, list[str]] = field(default_factory=dict)
    # pyinfra takes each pattern for a group's name first. These groups have the partners too.
    groups: dict[str, list[str]] = field(default_factory=dict)


def select_hosts(fleet: Fleet, options: Mapping[str, Any]) -> Selection:
    """pyinfra only warns of a pattern that matches nothing, and then succeeds in doing nothing."""
    playbooks = {os.path.basename(path) for path in options["operations"]}
    if playbooks <= {"remove.py", "stop.py"}:
        _add_retired(fleet, options)
    takes_away = bool(playbooks & {"remove.py", "stop.py", "drain.py"})
    names = [] if playbooks <= _BY_HOST else services_of(options) or fleet.services
    named = {
        "limit": _matching(fleet, options, "limit", suggests=not takes_away),
        "exclude": _matching(fleet, options, "exclude"),
    }
    whole = {option: _with_partners(fleet, names, hosts) for option, hosts in named.items()}
    if not (chosen := (whole["limit"] or set(fleet.hosts)) - whole["exclude"]):
        raise Failure("--exclude leaves no host. Exclude fewer.")

    unrelated = _unrelated(fleet, services_of(options))
    if playbooks == {"usage.py"} and fleet.gateways:
        unrelated = fleet.hosts.keys() - {h for one in fleet.gateways.values() for h in one.hosts}
        if chosen <= unrelated:
            raise Failure("These hosts have no shared gateway. Change --limit.")
    if not (chosen := chosen - unrelated):
        raise Failure("These hosts do not have that service. Change --limit or --service.")
    out = {host: reason for host, reason in fleet.out.items() if host not in options["limit"]}
    if not chosen - out.keys():
        raise Failure("The fleet file has all of these hosts as out. Name one with --limit HOST.")
    hosts = [host for host in fleet.hosts if host in chosen and host not in out]
    hidden, partners, groups = unrelated | out.keys(), {}, {}
    for option in (option for option in whole if whole[option] != named[option]):
        shown = [host for host in fleet.hosts if host in whole[option] and host not in hidden]
        groups[options[option][0]] = shown
        partners[option] = [host for host in shown if host not in named[option]]
    return Selection(hosts, hidden, {h: out[h] for h in out if h in chosen}, partners, groups)


def _with_partners(fleet: Fleet, names: Iterable[str], hosts: set[str]) -> set[str]:
    """And all that share a replica of these services with them, directly or through others."""
    links: dict[str, list[str]] = {host: [] for host in hosts}
    for name in (n for n in names if n in fleet.services and fleet.services[n].spans_hosts):
        for replica in fleet.replicas_of(name):
            for host in replica:
                links.setdefault(host, []).append(replica[0])
    return {host for some in connected(links) if not hosts.isdisjoint(some) for host in some}


def _matching(
    fleet: Fleet, options: Mapping[str, Any], option: str, suggests: bool = True
) -> set[str]:
    everyone = list(fleet.hosts)
    groups = {"all": everyone} | {name: group.hosts for name, group in fleet.groups.items()}
    hosts: set[str] = set()
    for pattern in options[option]:
        if not (found := groups.get(pattern) or [h for h in everyone if fnmatch(h, pattern)]):
            # The nearest name is that of a host which is meant to go on serving.
            advice = suggest(pattern, [*fleet.groups, *everyone[:50]]) if suggests else "Check it."
            if "," in pattern:
                advice = f"Give --{option} once for each."
            raise Failure(f"--{option} {pattern} matches no host or group. {advice}")
        hosts.update(found)
    return hosts


def _add_retired(fleet: Fleet, options: Mapping[str, Any]) -> None:
    """They are logged in to as the hosts of the first group are, or of the one that is named."""
    known, names = {"all", *fleet.groups, *fleet.hosts}, []
    for pattern in (pattern for pattern in options["limit"] if pattern not in known):
        with suppress(ValueError):
            names += [pattern] if expand_hosts([pattern]) == [pattern] else []
    like = data_of(options).get("group") or next(iter(fleet.groups))
    if like not in fleet.groups:
        raise Failure(f'There is no group "{like}". {suggest(like, fleet.groups)}')
    if names:
        fleet.groups[RETIRED] = Group(hosts=[*dict.fromkeys(names)], ssh=fleet.groups[like].ssh)


def _unrelated(fleet: Fleet, names: list[str]) -> set[str]:
    """Hosts where none of these services can be. One that has left the file may be anywhere."""
    if not names or not set(names) <= set(fleet.services):
        return set()
    services = [fleet.services[name] for name in names]
    groups = {RETIRED, *(group for service in services for group in service.groups)}
    others = (
        host for name, one in fleet.groups.items() if name not in groups for host in one.hosts
    )
    gateways = filter(None, map(fleet.gateway_of, names))
    return set(others) - {host for gateway in gateways for host in gateway.hosts}
