"""Which of a host's services and gateways belong to a fleet.

A host records each one's owner: a fleet's name or, for a fleet file without one, its absolute path.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from inferfleet.fleet import Fleet, Service
from inferfleet.plan.host.survey import ObservedGateway, ObservedService
from inferfleet.plan.software.locks import model_request
from inferfleet.probe.layout import BATCH_SUFFIX, TUNE_SUFFIX


@dataclass(frozen=True)
class Ownership:
    fleet: Fleet
    # Of the fleet file.
    path: str
    # Where the file lay before it had a name. All that was deployed from there is this fleet's.
    former_paths: frozenset[str] = frozenset()
    # Whether what looks like this fleet's, and came from another path, counts as its own.
    by_likeness: bool = True

    @classmethod
    def of(
        cls,
        fleet: Fleet,
        path: str,
        hosts: Mapping[str, Mapping[str, ObservedService]],
        by_likeness: bool = True,
    ) -> Self:
        """A path alone settles nothing: CI gives one path to many files, and many paths to one."""
        paths = set()
        for host, services in hosts.items():
            for name, seen in services.items():
                service = _listed(fleet, host, name)
                if not (fleet.name and service and seen.fleet) or is_name(seen.fleet):
                    continue
                if seen.fleet == path or (by_likeness and _is_same(service, seen)):
                    paths.add(seen.fleet)
        return cls(fleet, path, frozenset(paths), by_likeness)

    @property
    def owner(self) -> str:
        return self.fleet.name or self.path

    def owns(self, host: str, name: str, seen: ObservedService) -> bool:
        is_listed = bool(_listed(self.fleet, host, name))
        if not seen.fleet:
            # It has never been started, or its state file is damaged.
            return is_listed or not seen.current
        if self.may_replace(seen.fleet) and name in self.fleet.services_on(host):
            return True
        return self._was_ours(seen.fleet, is_listed)

    def owns_gateway(self, host: str, name: str, seen: ObservedGateway) -> bool:
        gateway, record = self.fleet.gateways_on(host).get(name), seen.record
        if not record:
            return bool(gateway) or not seen.enabled
        if gateway and not is_name(record.fleet):
            behind = ((s, self.fleet.hosts_of(s)) for s in self.fleet.services_behind(name))
            hosts = [record.member_name(service, host) for service, own in behind for host in own]
            is_same = record.front.port == gateway.front_port and {*record.members} <= {*hosts}
            is_ours = record.fleet == self.path or (self.by_likeness and is_same)
            if is_ours or self.may_replace(record.fleet):
                return True
        return self._was_ours(record.fleet, bool(gateway))

    def only_looks_ours(self, owner: str | None) -> bool:
        return owner in self.former_paths - {self.path, *self.fleet.adopt}

    def may_replace(self, owner: str) -> bool:
        """Files without a name are not kept from each other's services."""
        return not (self.fleet.name or is_name(owner))

    def advice(self, owner: str) -> str:
        """For a service that both this fleet and `owner` want."""
        key = f"adopt: [{owner}]" if self.fleet.name else f"name: {owner}"
        return (
            "Give this service another name, or other hosts. If that one is this fleet's own, add "
            f'"{key}" to the fleet file.'
        )

    def _was_ours(self, owner: str, is_listed: bool) -> bool:
        is_adopted = is_listed and owner in self.fleet.adopt
        return owner == self.owner or owner in self.former_paths or is_adopted


def is_name(owner: str) -> bool:
    return not owner.startswith("/")


def describe(owner: str | None) -> str:
    if not owner:
        return "an unknown fleet"
    return f'fleet "{owner}"' if is_name(owner) else f"the fleet file {owner}"


def marked(service: str, other_owner: str | None) -> str:
    """For a table."""
    return f"{service} (of {other_owner})" if other_owner else service


def _listed(fleet: Fleet, host: str, name: str) -> Service | None:
    """The service of that name, or the one whose batch or trial it is."""
    services = fleet.services_on(host)
    names = (name, name.removesuffix(BATCH_SUFFIX), name.removesuffix(TUNE_SUFFIX))
    return next((services[one] for one in names if one in services), None)


def _is_same(service: Service, seen: ObservedService) -> bool:
    """By engine, port and model, which can be told without planning a release."""
    model, source = seen.manifest.get("model", {}), service.model
    asked = model_request(service) if source.where == "hub" else None
    path = PurePosixPath(source.location)
    folders = (str(path), str(path.parent)) if source.where == "host" else (None,)
    return (
        seen.manifest.get("engine") == service.engine
        and seen.manifest.get("ports", [])[:1] == [service.port]
        and model.get("asked") == asked
        and model.get("folder") in folders
    )
