"""Which hosts a run connects to, by --limit, --exclude, --service and the fleet file's `out`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

from inferfleet.errors import Failure, suggest
from inferfleet.fleet import Fleet, Group
from inferfleet.fleet.schema.hosts import expand_hosts
from inferfleet.steps.context.config import data_of, services_of

# The group of the hosts that --limit names, and that have left the fleet file.
RETIRED = "retired:hosts"


@dataclass(frozen=True)
class Selection:
    hosts: list[str]
    # Those that are kept from pyinfra, which would connect to them.
    hidden: set[str]
    out: dict[str, str]


def select_hosts(fleet: Fleet, options: Mapping[str, Any]) -> Selection:
    """pyinfra only warns of a pattern that matches nothing, and then succeeds in doing nothing."""
    playbooks = {os.path.basename(path) for path in options["operations"]}
    if playbooks <= {"remove.py", "stop.py"}:
        _add_retired(fleet, options)
    takes_away = bool(playbooks & {"remove.py", "stop.py", "drain.py"})
    limited = _matching(fleet, options, "limit", suggests=not takes_away) or set(fleet.hosts)
    if not (chosen := limited - _matching(fleet, options, "exclude")):
        raise Failure("--exclude leaves no host. Exclude fewer.")

    unrelated = _unrelated(fleet, services_of(options))
    if not (chosen := chosen - unrelated):
        raise Failure("These hosts do not have that service. Change --limit or --service.")
    out = {host: reason for host, reason in fleet.out.items() if host not in options["limit"]}
    if not chosen - out.keys():
        raise Failure("The fleet file has all of these hosts as out. Name one with --limit HOST.")
    hosts = [host for host in fleet.hosts if host in chosen and host not in out]
    return Selection(hosts, unrelated | out.keys(), {h: out[h] for h in out if h in chosen})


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
    return set(others) - {service.gateway.host for service in services if service.gateway}
