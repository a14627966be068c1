"""The fleet file as a whole. A key's docstring is its entry in the manual and in the schema."""

from difflib import get_close_matches
from itertools import count
from typing import Annotated, Self

from pydantic import Field, model_validator

from inferfleet.errors import SettingError, counted, suggest
from inferfleet.fleet.schema.gateway import AnyGateway, SharedGateway
from inferfleet.fleet.schema.groups import Group, Override
from inferfleet.fleet.schema.hosts import LOCAL, form_replicas
from inferfleet.fleet.schema.monitoring import Monitoring
from inferfleet.fleet.schema.service import Service
from inferfleet.fleet.schema.values import FormatVersion, LocalPath, Many, Name, Section, Text

# pyinfra's own groups, and the parameters of the constructor that receives ours as keywords.
_RESERVED_GROUPS = ("all", "inventory", "names_data", "override_data", "self")


class Fleet(Section):
    version: FormatVersion = 1
    """The version of the file's format."""
    extends: Text | None = None
    """A fleet file whose settings this file [starts from](#sharing-settings-between-files)."""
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
    gateways: dict[Name, SharedGateway] = {}
    """Load balancers that [services share](shared-gateways.md), by name."""
    monitoring: Monitoring = Monitoring()
    """How [Prometheus](monitoring.md) reaches the hosts."""
    bundle: LocalPath | None = None
    """The [bundle](offline.md#bundles)'s folder. By default, the fleet file's path with the
    extension `.bundle`."""

    @property
    def hosts(self) -> dict[str, Group]:
        """Every host with its group, in the file's order."""
        return {host: one.for_host(host) for one in self.groups.values() for host in one.hosts}

    @property
    def out(self) -> dict[str, str]:
        """The hosts that are out of service, each with the reason."""
        overrides = (pair for group in self.groups.values() for pair in group.overrides.items())
        return {host: override.out for host, override in overrides if override.out}

    @property
    def watchdog_port(self) -> int:
        """The usual one gives way to a service or a gateway that has it."""
        return next(port for port in count(self.monitoring.port) if not self._owner_of(port))

    def _owner_of(self, port: int) -> str | None:
        fronts = [name for name, one in self.all_gateways.items() if port in one.ports.values()]
        servers = [name for name, one in self.services.items() if port in one.possible_ports]
        return next(iter(fronts + servers), None)

    def group_of(self, host: str) -> str:
        return next(name for name, group in self.groups.items() if host in group.hosts)

    def override(self, host: str) -> Override:
        return self.groups[self.group_of(host)].override(host)

    def hosts_of(self, name: str) -> list[str]:
        """A service's hosts. Those that are out are included, and spares are not."""
        if not self.services[name].spans_hosts:
            return self._offered(name)
        return [host for replica in self.replicas_of(name) for host in replica]

    def replicas_of(self, name: str) -> list[tuple[str, ...]]:
        """The hosts that serve together, head first. As a rule each host stands alone."""
        return form_replicas(self._offered(name), self.services[name].hosts_per_replica, self.out)

    def ranks_of(self, name: str, host: str) -> tuple[str, ...]:
        """The hosts of that host's replica. Empty unless it is one of several."""
        spans_hosts = name in self.services and self.services[name].spans_hosts
        replicas = self.replicas_of(name) if spans_hosts else ()
        return next((replica for replica in replicas if host in replica), ())

    def spares_of(self, name: str) -> list[str]:
        taken = {*self.hosts_of(name), *self.out}
        return [host for host in self._offered(name) if host not in taken]

    def _offered(self, name: str) -> list[str]:
        service = self.services[name]
        return service.hosts or [h for group in service.groups for h in self.groups[group].hosts]

    def services_on(self, host: str) -> dict[str, Service]:
        """Each with the host's own `env`."""
        here = {name: one for name, one in self.services.items() if host in self.hosts_of(name)}
        if env := here and self.override(host).env:
            return {name: s.model_copy(update={"env": s.env | env}) for name, s in here.items()}
        return here

    def first_alike(self) -> dict[str, str]:
        """For each host, the first that the file gives the same services, cards and variables."""
        narrowed = [set(service.hosts) for service in self.services.values() if service.hosts]
        by_host = (name for name, s in self.services.items() if s.spans_hosts or s.names_host)
        singular = {host for name in by_host for host in self.hosts_of(name)}
        firsts: dict[object, str] = {}
        alike = {}
        for name, group in self.groups.items():
            for host in group.hosts:
                override = group.override(host)
                is_own = bool(override.skip_cards or override.env) or host in singular
                kind = (name, is_own and host, *(host in hosts for hosts in narrowed))
                alike[host] = firsts.setdefault(kind, host)
        return alike

    def unlike_hosts(self) -> list[str]:
        return list(dict.fromkeys(self.first_alike().values()))

    @property
    def all_gateways(self) -> dict[str, AnyGateway]:
        """The shared ones, and each service's own under the service's name."""
        named = ((name, service.gateway) for name, service in self.services.items())
        own = {name: one for name, one in named if one and one.host not in self.gateways}
        return {**own, **self.gateways}

    def gateways_on(self, host: str) -> dict[str, AnyGateway]:
        return {name: one for name, one in self.all_gateways.items() if host in one.hosts}

    def gateway_name(self, service: str) -> str | None:
        if not (gateway := self.services[service].gateway):
            return None
        return gateway.host if gateway.host in self.gateways else service

    def gateway_of(self, service: str) -> AnyGateway | None:
        gateway = self.services[service].gateway
        return gateway and self.gateways.get(gateway.host, gateway)

    def services_behind(self, gateway: str) -> list[str]:
        return [name for name in self.services if self.gateway_name(name) == gateway]

    def gateway_keys(self, gateway: str) -> tuple[str, ...]:
        """Where the file has it."""
        is_shared = gateway in self.gateways
        return ("gateways", gateway) if is_shared else ("services", gateway, "gateway")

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
        for name, service in self.services.items():
            for group in (group for group in service.groups if group not in self.groups):
                message = f'there is no group "{group}". {suggest(group, self.groups)}'
                raise SettingError(message, "services", name, "group")
            members = dict.fromkeys(h for group in service.groups for h in self.groups[group].hosts)
            for host in (host for host in service.hosts if host not in members):
                message = f"{host} is not in the service's group. {suggest(host, [*members][:50])}"
                raise SettingError(message, "services", name, "hosts")
        return self

    @model_validator(mode="after")
    def _replicas_have_hosts(self) -> Self:
        for name, service in self.services.items():
            hosts, keys = self._offered(name), ("services", name, "hosts_per_replica")
            if len(hosts) < service.hosts_per_replica:
                message = (
                    f"the service has {counted(len(hosts), 'host')}. Add hosts, or lower this."
                )
                raise SettingError(message, *keys)
            if service.spans_hosts and LOCAL in hosts:
                message = f"other hosts cannot reach {LOCAL}. Give that host's name or address."
                raise SettingError(message, *keys)
        return self

    @model_validator(mode="after")
    def _ports_are_distinct(self) -> Self:
        for host in self.unlike_hosts():
            owners: dict[int, str] = {}
            for name, service in self.services_on(host).items():
                for port in service.ports:
                    if (owner := owners.setdefault(port, name)) != name:
                        message = f'service "{owner}" has port {port} on these hosts. '
                        raise SettingError(f"{message}Choose another.", "services", name, "port")
        return self

    @model_validator(mode="after")
    def _monitoring_has_a_port(self) -> Self:
        is_chosen = "port" in self.monitoring.model_fields_set
        if is_chosen and (owner := self._owner_of(self.monitoring.port)):
            message = f'"{owner}" has this port. Choose another.'
            raise SettingError(message, "monitoring", "port")
        return self

    @model_validator(mode="after")
    def _services_name_gateways(self) -> Self:
        for name, service in self.services.items():
            if not (gateway := service.gateway):
                continue
            keys, is_shared = ("services", name, "gateway"), gateway.host in self.gateways
            if is_shared and (own := sorted(gateway.model_fields_set - {"host"})):
                raise SettingError(f"move this key to gateways.{gateway.host}.", *keys, own[0])
            if not is_shared and name in self.gateways:
                message = f"its own gateway would share a name with gateways.{name}. Rename that."
                raise SettingError(message, *keys)
            alike = get_close_matches(gateway.host, self.gateways, 1, cutoff=0.75)
            if alike and not is_shared and gateway.host not in self.hosts:
                message = f'there is no gateway "{gateway.host}". Did you mean "{alike[0]}"?'
                raise SettingError(f"{message} If it is a host, put it in a group.", *keys)
        return self

    @model_validator(mode="after")
    def _shared_gateways_have_services(self) -> Self:
        for name, gateway in self.gateways.items():
            keys, behind = ("gateways", name), self.services_behind(name)
            if name in self.hosts or name in gateway.hosts:
                raise SettingError("a host has this name too. Choose another.", *keys)
            if not behind:
                message = f"no service uses it. Give one gateway: {name}, or remove this."
                raise SettingError(message, *keys)
            if not gateway.keys and (guarded := [s for s in behind if self.services[s].api_key]):
                message = f"anyone could use {guarded[0]} without its api_key. Add keys."
                raise SettingError(message, *keys)
            for team, settings in gateway.keys.items():
                for model in (model for model in settings.models if model not in behind):
                    message = f'no service "{model}" uses this gateway. {suggest(model, behind)}'
                    raise SettingError(message, *keys, "keys", team, "models")
        return self

    @model_validator(mode="after")
    def _gateways_have_a_place(self) -> Self:
        for name, gateway in self.all_gateways.items():
            for host in gateway.hosts:
                self._place_gateway(name, gateway, host)
            if self.out.keys() >= {*gateway.hosts}:
                message = (
                    f"{gateway.hosts[0]} is out. Move the gateway to a host that is in service."
                )
                raise SettingError(message, *self.gateway_keys(name))
        addresses: dict[str, str] = {}
        for name, gateway in self.gateways.items():
            if gateway.address and addresses.setdefault(gateway.address, name) != name:
                message = f'"{addresses[gateway.address]}" has this address. Choose another.'
                raise SettingError(message, "gateways", name, "address")
        return self

    def _place_gateway(self, name: str, gateway: AnyGateway, host: str) -> None:
        """A host that is in no group gets one, and is logged in to as the service's hosts are."""
        keys = self.gateway_keys(name)
        if host not in self.hosts and host in self.groups:
            advice = "List its hosts." if name in self.gateways else "Name one host."
            raise SettingError(f'"{host}" is a group. {advice}', *keys)
        if host not in self.hosts:
            like = self.groups[self.services[self.services_behind(name)[0]].groups[0]]
            others = own.hosts if (own := self.groups.get(f"{name}:gateway")) else []
            group = Group(hosts=[*others, host], ssh=like.ssh, proxy=like.proxy)
            self.groups[f"{name}:gateway"] = group
        servers = [(other, one.ports) for other, one in self.services_on(host).items()]
        fronts = [(o, one.ports.values()) for o, one in self.gateways_on(host).items() if o != name]
        for key, port in gateway.ports.items():
            for owner in (owner for owner, taken in (*servers, *fronts) if port in taken):
                raise SettingError(f'"{owner}" has port {port} there. Choose another.', *keys, key)
