"""What watches a fleet between deploys: each host's watchdog, and the site's Prometheus."""

import ipaddress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from inferfleet.fleet.schema import values

USUAL_PORT = 19480


class Watchdog(values.Section):
    timeout: Annotated[float, Field(ge=1, le=86_400)] = 120
    """Seconds that a replica may make no progress before it is restarted. Must be more than the
    engine's longest single step. Short form: `watchdog: SECONDS`."""


def _switch_or_settings(value: Any) -> Any:
    if (is_on := values.as_switch(value)) is not None:
        return {} if is_on else None
    return {"timeout": value} if isinstance(value, str | int | float) else value


WatchdogOrOff = Annotated[Watchdog | None, BeforeValidator(_switch_or_settings)]


def _network(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text, strict=False))
    except ValueError:
        advice = "Write an IP address, or a network such as 10.0.0.0/24."
        raise ValueError(f'"{text[:60]}" is not an address. {advice}') from None


class Monitoring(values.Section):
    scrapers: Annotated[list[Annotated[str, AfterValidator(_network)]], values.Many] = []
    """The IP addresses or networks from which Prometheus may read the hosts' and the engines'
    metrics. By default, only each host itself."""
    port: values.Port = USUAL_PORT
    """The watchdog's port on each host, for Prometheus and for gateways."""
