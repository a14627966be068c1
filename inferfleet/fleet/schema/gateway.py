"""Load balancers: a service's own `gateway`, and the `gateways` that services share."""

import ipaddress
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from inferfleet.errors import SettingError
from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.hosts import LOCAL, expand_hosts

MAX_HOSTS = 8


def _one_host(pattern: str) -> str:
    try:
        host, *others = expand_hosts([pattern])
    except ValueError as error:
        raise ValueError(str(error)) from None
    if others:
        raise ValueError("a gateway runs on one host, unless it is under gateways. Name one.")
    return host


def _network(text: str) -> str:
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        network = None
    if network is None or network.num_addresses < 4:
        raise ValueError(f'"{text}" is not a network such as 10.0.0.0/24.')
    return str(network)


def _floating_address(text: str) -> str:
    address = ipaddress.ip_address(text)
    if (
        address.version != 4
        or address.is_loopback
        or address.is_unspecified
        or address.is_multicast
    ):
        raise ValueError("write a spare IPv4 address in the hosts' network, such as 10.0.0.5.")
    return text


def _key_file(value: Any) -> Any:
    """Anything but a path may be the key itself, which `Secret` refuses without repeating it."""
    return {"file": value} if isinstance(value, str) and "PRIVATE KEY" not in value else value


class Tls(values.Section):
    certificate: values.LocalPath
    """A PEM file on the controller, with the certificate chain. Short form: `tls: FILE`."""
    key: Annotated[values.Secret, BeforeValidator(_key_file)] | None = None
    """The private key, with no password, as a path or a [secret](#secrets). By default, read from
    the certificate's file."""


class Frontend(values.Section):
    """What both kinds of gateway have."""

    port: values.Port | None = None
    """The port to listen on. By default 80, or 443 with `tls`."""
    bind: values.Address = "0.0.0.0"
    """The IP address to listen on."""
    tls: Annotated[Tls, values.short_for("certificate")] | None = None
    """Serves HTTPS."""
    network: Annotated[str, AfterValidator(_network)] | None = None
    """A network such as `10.0.0.0/24`, in which the load balancer reaches each host. By default,
    the load balancer resolves the name that SSH uses."""

    @property
    def front_port(self) -> int:
        return self.port or (443 if self.tls else 80)


class Gateway(Frontend):
    host: Annotated[values.Text, AfterValidator(_one_host)]
    """The host that runs the load balancer. If it is in no group, it gets the SSH settings of the
    service's group. Short form: `gateway: HOST`."""

    @property
    def hosts(self) -> list[str]:
        return [self.host]

    @property
    def public_host(self) -> str:
        """Where clients reach it."""
        return self.host

    @property
    def ports(self) -> dict[str, int]:
        """By the key that sets each."""
        return {"port": self.front_port}


class Team(values.Section):
    key: Annotated[list[values.Secret], Field(min_length=1, max_length=8), values.Many]
    """A [secret](#secrets): the key that the team sends. To rotate it, list the old and the new."""
    models: Annotated[list[values.Text], Field(min_length=1), values.Many] = []
    """The services that the team may use, with their adapters. By default, all."""
    concurrent: values.Count | None = None
    """The most requests that the team may have open at once, on each gateway host."""
    requests_per_minute: values.Count | None = None
    """The most requests that the team may send in a minute, to each gateway host."""


class SharedGateway(Frontend):
    hosts: Annotated[
        list[values.Text], Field(min_length=1), values.Many, AfterValidator(expand_hosts)
    ]
    """The hosts that run the load balancer, up to 8. One that is in no group gets the SSH settings
    of the first service's group."""
    address: Annotated[values.Address, AfterValidator(_floating_address)] | None = None
    """A spare IPv4 address, which keepalived [moves](shared-gateways.md#several-hosts) to a host
    that works."""
    keys: dict[values.Name, Team] = {}
    """The teams that may use the gateway, by name. Without any, it asks for no key."""
    affinity: bool = False
    """Sends each turn of a conversation to the [same replica](shared-gateways.md#affinity)."""
    max_request_mb: Annotated[int, Field(ge=1, le=128)] = 16
    """The largest request body, in MiB, up to 128."""
    metrics_port: values.Port = 19490
    """The port of the gateway's metrics, for `monitoring.scrapers`."""

    @property
    def public_host(self) -> str:
        return self.address or self.hosts[0]

    def team_for(self, service: str, name: str | None = None) -> Team | None:
        """The first that may use it, or else the one that is named."""
        teams = (team for own, team in self.keys.items() if name in (None, own))
        return next((team for team in teams if service in (team.models or [service])), None)

    @property
    def ports(self) -> dict[str, int]:
        return {"port": self.front_port, "metrics_port": self.metrics_port}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.hosts) > MAX_HOSTS:
            raise SettingError(f"a gateway has {MAX_HOSTS} hosts at most. List fewer.", "hosts")
        if len(self.hosts) > 1 and LOCAL in self.hosts:
            message = f"other hosts cannot reach {LOCAL}. Give that host's name or address."
            raise SettingError(message, "hosts")
        is_moving = self.address or len(self.hosts) > 1
        if is_moving and not ipaddress.ip_address(self.bind).is_unspecified:
            raise SettingError("not every host has this address. Remove the key.", "bind")
        if self.address in self.hosts:
            raise SettingError("this is a host's own address. Write a spare one.", "address")
        if self.front_port == self.metrics_port:
            raise SettingError("the gateway itself has this port. Choose another.", "metrics_port")
        return self


AnyGateway = Gateway | SharedGateway
