"""One connection to a bastion for all the hosts behind it.

pyinfra opens one for each host, and a default sshd turns some away when over ten arrive at once.
"""

from typing import Any

import gevent
import paramiko
from pyinfra.api.exceptions import ConnectError
from pyinfra.connectors.sshuserclient import client
from pyinfra.connectors.sshuserclient.client import SSHClient

from inferfleet.errors import SettingError
from inferfleet.fleet import Ssh
from inferfleet.steps.link import tune_transport
from inferfleet.steps.ssh import host_data

_logins: dict[tuple[Any, ...], "gevent.Greenlet[..., Any]"] = {}


def share_bastions() -> None:
    # By this name pyinfra makes the clients of ProxyJump, and no others.
    vars(client)["SSHClient"] = _Hop


class _Hop:
    """Answers the two calls that pyinfra makes of a bastion's client."""

    def connect(self, name: str, sock: paramiko.Channel | None, **options: Any) -> None:
        self._key = (name, options["port"], options["username"], sock and sock.get_transport())
        if _is_usable(_logins.get(self._key)):
            if sock:
                sock.close()
        else:
            _logins[self._key] = gevent.spawn(_log_in, name, sock=sock, **options)
        self._login = _logins[self._key]
        if isinstance(outcome := self._login.get(), Exception):
            raise outcome

    def gateway(self, *ends: Any, timeout: float | None) -> paramiko.Channel:
        try:
            channel: paramiko.Channel = self._login.get().gateway(*ends, timeout=timeout)
        except paramiko.ChannelException:
            raise
        except (paramiko.SSHException, OSError, EOFError):
            # It may have gone silent. Those who use it keep it, and the next try makes another.
            if _logins.get(self._key) is self._login:
                del _logins[self._key]
            raise
        return channel


def _is_usable(login: "gevent.Greenlet[..., Any] | None") -> bool:
    if login is None or not login.ready():
        return login is not None
    transport = login.value.get_transport() if isinstance(login.value, SSHClient) else None
    return bool(transport and transport.is_active())


def _log_in(name: str, **options: Any) -> SSHClient | Exception:
    """A failure is returned, for all who wait to raise. pyinfra retries an SSHException."""
    bastion = SSHClient()
    try:
        strictness = host_data(name, Ssh(port=int(options["port"])))["ssh_strict_host_key_checking"]
        bastion.connect(name, _pyinfra_ssh_strict_host_key_checking=strictness, **options)
    except (paramiko.AuthenticationException, paramiko.BadHostKeyException, SettingError) as error:
        return ConnectError(f"Bastion {name}: {error}")
    except (paramiko.SSHException, OSError, EOFError) as error:
        return paramiko.SSHException(f"bastion {name}: {error}")
    if transport := bastion.get_transport():
        tune_transport(transport)
    return bastion
