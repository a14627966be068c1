"""Whether the HAProxy of a host's distribution can be a gateway."""

from collections.abc import Collection

from inferfleet.accelerators.system import System
from inferfleet.errors import SettingError

# What the RHEL family's SELinux policy lets it listen on, and connect to.
_BINDS = {80, 81, 443, 488, 5000, 8008, 8009, 8080, 8118, 8123, 8443, 9000, *range(10001, 10011)}
_CONNECTS = {*_BINDS, 4331, 5001, 5003, 5004, 5005}


def require_release(host: str, system: System) -> None:
    """An HAProxy that is already installed is judged when it reads the configuration."""
    is_rhel8 = system.manager == "dnf" and system.version.partition(".")[0] == "8"
    if is_rhel8 and "haproxy" not in system.programs:
        raise SettingError(
            f"{system.id} 8 has HAProxy 1.8, which is too old. "
            f"Install 2.6 or newer on {host}, or name another host.",
            "gateway",
        )


def require_ports(host: str, system: System, front: int, replicas: Collection[int]) -> None:
    """Under SELinux, HAProxy would start, and answer every request with 503."""
    denied = sorted({front} - _BINDS | {*replicas} - _CONNECTS)
    if system.confines_haproxy and denied:
        raise SettingError(
            f"SELinux keeps HAProxy on {host} from port {denied[0]}. "
            "Run this there: setsebool -P haproxy_connect_any on",
            "gateway",
        )
