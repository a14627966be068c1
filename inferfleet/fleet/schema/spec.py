"""The fleet file as a whole. A key's docstring is its entry in the manual and in the schema."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from inferfleet.errors import SettingError, suggest
from inferfleet.fleet.schema.gateway import Gateway
from inferfleet.fleet.schema.groups import Group
from inferfleet.fleet.schema.service import Service
from inferfleet.fleet.schema.values import FormatVersion, LocalPath, Many, Name, Section, Text

# pyinfra's own groups, and the parameters of the constructor that receives ours as keywords.
_RESERVED_GROUPS = ("all", "inventory", "names_data", "override_data", "self")


class Fleet(Section):
    version: FormatVersion = 1
    """The version of the file's format."""
    name: Name | None = None
    """The name by which [hosts know this fleet](fleets.md), even if the file moves. Fleets that
    share a host must have different names."""
    adopt: Annotated[list[Text], Many] = []
    """Fleets from which this fleet [takes over](fleets.md#renaming-a-fleet) the services listed
    here. Give each fleet's name, or its file's path if it has no name."""
    groups: Annotated[dict[Name, Group], Field(min_length=1)]
    """Groups of hosts, by name."""
    services: Annotated[dict[Name, Service], Field(min_length=1)]
    """The services to run, by name."""
    bundle: LocalPath | None = None
    """The [bundle](offline.md#bundles)'s folder. By default, the fleet file's path with the
    extension `.bundle`."""

    @property
    def hosts(self) -> dict[str, Group]:
        """Every host with its group, in the file's order."""
        return {host: group for group in self.groups.values() for host in group.hosts}

    def services_on(self, host: str) -> dict[str, Service]:
        return {
            name: service
            for name, service in self.services.items()
            if host in self.groups[service.group].hosts
        }

    def gateways_on(self, host: str) -> dict[str, Gateway]:
        """The gateways that run on `host`, by the names of their services."""
        gateways = ((name, service.gateway) for name, service in self.services.items())
        return {name: gateway for name, gateway in gateways if gateway and gateway.host == host}

    @model_validator(mode="after")
    def _adopts_under_a_name(self) -> Self:
        if self.adopt and not self.name:
            raise SettingError("only a fleet with a name can adopt. Add name: NAME.", "adopt")
        return self

    @model_validator(mode="after")
    def _groups_are_distinct(self) -> Self:
        group_of: dict[str, str] = {}
        for name, group in self.groups.items():
            if name in _RESERVED_GROUPS:
                raise SettingError("pyinfra keeps this name. Choose another.", "groups", name)
            for host in group.hosts:
                if group_of.setdefault(host, name) != name:
                    message = f'{host} is already in group "{group_of[host]}". Keep it in one.'
                    raise SettingError(message, "groups", name, "hosts")
        return self

    @model_validator(mode="after")
    def _services_have_a_place(self) -> Self:
        owners: dict[tuple[str, int], str] = {}
        for name, service in self.services.items():
            if service.group not in self.groups:
                message = f'there is no group "{service.group}". '
                message += suggest(service.group, self.groups)
                raise SettingError(message, "services", name, "group")
            for port in service.ports:
                owner = owners.setdefault((service.group, port), name)
                if owner != name:
                    message = f'service "{owner}" has port {port} on these hosts. Choose another.'
                    raise SettingError(message, "services", name, "port")
        return self

    @model_validator(mode="after")
    def _gateways_have_a_place(self) -> Self:
        """A host that is in no group gets one, and is logged in to as the service's hosts are."""
        for name, service in self.services.items():
            if not (gateway := service.gateway):
                continue
            if gateway.host not in self.hosts and gateway.host in self.groups:
                message = f'"{gateway.host}" is a group. Name one host.'
                raise SettingError(message, "services", name, "gateway")
            if gateway.host not in self.hosts:
                group = self.groups[service.group]
                own = Group(hosts=[gateway.host], ssh=group.ssh, proxy=group.proxy)
                self.groups[f"{name}:gateway"] = own
            ports = {other: s.ports for other, s in self.services_on(gateway.host).items()}
            listeners = {o: [g.front_port] for o, g in self.gateways_on(gateway.host).items()}
            del listeners[name]
            for owner, taken in (*ports.items(), *listeners.items()):
                if gateway.front_port in taken:
                    message = f'"{owner}" has port {gateway.front_port} there. Choose another.'
                    raise SettingError(message, "services", name, "gateway", "port")
        return self
