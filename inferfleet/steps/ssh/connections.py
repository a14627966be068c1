"""Connects pyinfra's hosts, with one login to a bastion for all the hosts behind it.

pyinfra makes one for each host, and a default sshd turns some away when over ten arrive at once.
"""

import atexit
import random
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import gevent
import paramiko
from paramiko.agent import AgentRequestHandler
from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
from pyinfra.api.exceptions import ConnectError
from pyinfra.connectors.ssh import SSHConnector

from inferfleet.errors import Failure, SettingError
from inferfleet.steps.deadline import CONNECTING, Overdue, deadline
from inferfleet.steps.ssh import transport_of
from inferfleet.steps.ssh.host_keys import host_key_name, refuse_if_revoked
from inferfleet.steps.ssh.keys import locked_keys, offers, passphrases
from inferfleet.steps.ssh.logins import Denied, log_in
from inferfleet.steps.ssh.routes import Route, route_to
from inferfleet.steps.ssh.sockets import ProxyCommand, Unreachable, open_socket, where
from inferfleet.steps.ssh.terminal import questions

_pyinfras_connect = SSHConnector.connect
_bastions: dict[Route, "gevent.Greenlet[..., paramiko.Transport | Failure | None]"] = {}


def share_bastions() -> None:
    """Hand pyinfra's connecting over to this module."""
    SSHConnector.connect = connect  # type: ignore[method-assign, assignment]


def connect(connector: SSHConnector) -> None:
    """In place of SSHConnector.connect. Its data has pyinfra's command line over the fleet file."""
    while True:
        asked = len(questions)
        try:
            with deadline.limit(1 if connector.host.connected else CONNECTING):
                return _connect(connector)
        except Overdue as overdue:
            # The time that an answer took has moved the deadline.
            if len(questions) == asked:
                raise ConnectError(f"the login {overdue}") from None


def _connect(connector: SSHConnector) -> None:
    data, host = connector.data, connector.host
    if data["ssh_paramiko_connect_kwargs"] or data["ssh_strict_host_key_checking"] == "ask":
        # Only pyinfra's own client knows what to do with these.
        _pyinfras_connect(connector)
        _refuse_revoked_key(connector)
        return
    if (given := data["ssh_key_password"]) and given not in passphrases:
        passphrases.append(given)
    # A question would hold up a rollout, so a host that has let us in before gets none.
    dialer = Dialer(connector.state.config.CONNECT_TIMEOUT, may_ask=not host.connected)
    pauses = data["ssh_connect_retry_min_delay"], data["ssh_connect_retry_max_delay"]
    for tries_left in range(data["ssh_connect_retries"], -1, -1):
        try:
            connector.client = dialer.connect(route_to(host.name, data))  # type: ignore[assignment]
            break
        except Failure as failure:
            if not (tries_left and isinstance(failure, Unreachable)):
                raise ConnectError(str(failure)) from None
        gevent.sleep(random.uniform(*pauses))
    if data["ssh_forward_agent"]:
        AgentRequestHandler(transport_of(host).open_session())


def _refuse_revoked_key(connector: SSHConnector) -> None:
    """pyinfra's own client does not. It has logged in, but has run nothing yet."""
    transport = transport_of(connector.host)
    try:
        route = route_to(connector.host.name, connector.data)
        name, key = host_key_name(*route.host_key_place), transport.get_remote_server_key()
        refuse_if_revoked(route.all_known_hosts, route.revocations, name, key)
    except Failure as failure:
        transport.close()
        raise ConnectError(str(failure)) from None


@dataclass(frozen=True)
class Dialer:
    least_timeout: float
    may_ask: bool

    def connect(self, route: Route) -> paramiko.SSHClient:
        """A passphrase is asked for only when the keys that need none have failed."""
        timeout = max(route.timeout, self.least_timeout)
        while True:
            asked, offered = len(questions), len(offers(route))
            try:
                return log_in(route, partial(self._dial, route, timeout), timeout)
            except Unreachable:
                if len(questions) == asked:
                    raise
            except Denied:
                # Another host may have had a key unlocked meanwhile.
                locked = locked_keys(route) if self.may_ask else []
                if len(offers(route)) == offered and not any(key.unlock() for key in locked):
                    raise
            except SettingError as error:
                raise Failure(str(error)) from None

    def _dial(self, route: Route, timeout: float) -> Any:
        if route.via:
            return self._jump(route.via, route, timeout)
        return ProxyCommand(route.command) if route.command else open_socket(route, timeout)

    def _jump(self, via: Route, route: Route, timeout: float) -> paramiko.Channel:
        login = _bastions.get(via)
        if login is None or (login.ready() and not _is_active(login.value)):
            login = _bastions[via] = gevent.spawn(self._log_in_to_bastion, via)
        if not isinstance(bastion := login.get(), paramiko.Transport):
            raise bastion or Unreachable(f"Bastion {via.name} hung up. Check its sshd's log.")
        end = time.monotonic() + timeout
        try:
            ends = (route.address, route.port), ("127.0.0.1", 0)
            channel = bastion.open_channel("direct-tcpip", *ends, timeout=timeout)
        except (paramiko.SSHException, OSError, EOFError) as error:
            # Of channels that fail at the same moment, paramiko gives only one its reason.
            if getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
                fix = "Check AllowTcpForwarding and PermitOpen in its sshd_config."
                raise Failure(
                    f"Bastion {via.name} may not forward to {where(route)}. {fix}"
                ) from None
            # It may have gone silent. Those who use it keep it, and the next try makes another.
            if time.monotonic() >= end and _bastions.get(via) is login:
                del _bastions[via]
            fix = "Check that the host is up, and its name and port as the bastion sees them."
            raise Unreachable(f"Bastion {via.name} cannot reach {where(route)}. {fix}") from None
        # Last opened, first closed. paramiko would begin with the outermost bastion, and then fail
        # to say goodbye through it.
        atexit.register(_close, channel)
        return channel

    def _log_in_to_bastion(self, bastion: Route) -> paramiko.Transport | Failure | None:
        """A failure is returned, for all who wait to raise."""
        try:
            return self.connect(bastion).get_transport()
        except Failure as failure:
            # Not Denied, which would ask for the passphrases of the hosts behind it.
            kind = Unreachable if isinstance(failure, Unreachable) else Failure
            return kind(f"Bastion {bastion.name}: {failure}")


def _close(channel: paramiko.Channel) -> None:
    with suppress(OSError, EOFError):
        channel.close()


def _is_active(outcome: object) -> bool:
    return isinstance(outcome, paramiko.Transport) and outcome.is_active()
