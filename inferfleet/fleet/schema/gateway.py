"""A service's `gateway`: the load balancer in front of its replicas."""

import ipaddress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from inferfleet.fleet.schema import values
from inferfleet.fleet.schema.hosts import expand_hosts


def _one_host(pattern: str) -> str:
    try:
        host, *others = expand_hosts([pattern])
    except ValueError as error:
        raise ValueError(str(error)) from None
    if others:
        raise ValueError("a gateway runs on one host. Name it without a range.")
    return host


def _network(text: str) -> str:
    try:
        network = ipaddress.ip_network(text, strict=False)
    except ValueError:
        network = None
    if network is None or network.num_addresses < 4:
        raise ValueError(f'"{text}" is not a network such as 10.0.0.0/24.')
    return str(network)


def _key_file(value: Any) -> Any:
    """Anything but a path may be the key itself, which `Secret` refuses without repeating it."""
    return {"file": value} if isinstance(value, str) and "PRIVATE KEY" not in value else value


class Tls(values.Section):
    certificate: values.LocalPath
    """A PEM file on the controller, with the certificate chain. Short form: `tls: FILE`."""
    key: Annotated[values.Secret, BeforeValidator(_key_file)] | None = None
    """The private key, with no password, as a path or a [secret](#secrets). By default, read from
    the certificate's file."""


class Gateway(values.Section):
    host: Annotated[values.Text, AfterValidator(_one_host)]
    """The host that runs the load balancer. If it is in no group, it gets the SSH settings of the
    service's group. Short form: `gateway: HOST`."""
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
