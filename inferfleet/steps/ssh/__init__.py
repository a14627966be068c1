"""The fleet file's SSH settings for pyinfra, and the connection that is made of them.

config.py reads ssh_config, and routes.py makes a Route of it for each host. connections.py follows
that through any bastions, with a login (logins.py) at each hop.
"""

import resource
from typing import Any

import paramiko
from pyinfra import logger
from pyinfra.api import Host
from pyinfra.api.exceptions import ConnectError

from inferfleet.errors import Failure, SettingError
from inferfleet.fleet import Ssh
from inferfleet.fleet.ansible.addresses import ssh_name
from inferfleet.steps.rpc.connection import ConnectionLost
from inferfleet.steps.ssh.config import settings_for
from inferfleet.steps.ssh.host_keys import load_host_key
from inferfleet.steps.ssh.routes import route_to

# A ProxyCommand logs in to its bastion once for each host, and so is turned away more often.
RETRIES = {"proxycommand": 6, "proxyjump": 2}
# Beside a connection to each host, or the files of its ProxyCommand.
SPARE_FILES, FILES_PER_HOST = 100, 4


def host_data(name: str, ssh: Ssh) -> dict[str, Any]:
    if ssh.key and not ssh.key.is_file():
        raise SettingError(f"{ssh.key} is not a file. Paths start at the fleet file.", "key")
    data = {
        "ssh_hostname": ssh_name(name) if ssh_name(name) != name else None,
        "ssh_user": ssh.user,
        "ssh_port": ssh.port,
        "ssh_key": ssh.key and str(ssh.key),
        "ssh_known_hosts_file": ssh.known_hosts and str(ssh.known_hosts),
    }
    # Now, so that a fault in ssh_config or known_hosts shows before any connection.
    route = route_to(name, data)
    load_host_key(route.all_known_hosts, route.address, route.port)
    proxy = "proxycommand" if route.command else "proxyjump" if route.via else ""
    data["ssh_strict_host_key_checking"] = "yes" if route.is_strict else "accept-new"
    data["ssh_connect_retries"] = RETRIES.get(proxy)
    return {key: value for key, value in data.items() if value}


def allow_connections(hosts: int) -> None:
    """Raise the limit on open files, which on macOS is 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = SPARE_FILES + FILES_PER_HOST * hosts
    if hard != resource.RLIM_INFINITY:
        if hard < SPARE_FILES + hosts:
            raise Failure(
                f"{hosts} hosts take {SPARE_FILES + hosts} open files, and {hard} are allowed. "
                "Raise ulimit -Hn, or take fewer at a time with --limit."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def address_of(name: str) -> str:
    return settings_for(ssh_name(name)).hostname


def transport_of(host: Host) -> paramiko.Transport:
    client = getattr(host.connector, "client", None)
    transport: paramiko.Transport | None = client and client.get_transport()
    # After a refused login it is still active, but would open no channel.
    if transport is None or not transport.is_authenticated():
        raise ConnectionLost("the connection was lost, and the host does not let us in again.")
    return transport


def reconnect(host: Host) -> None:
    """pyinfra never does this by itself. A failure shows when the transport is next used."""
    if client := getattr(host.connector, "client", None):
        client.close()
    host.connector.disconnect()
    try:
        host.connector.connect()
    except ConnectError as error:
        logger.debug("Could not reconnect to %s: %s", host.name, error)
