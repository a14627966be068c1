"""One login to one host. Each way in which it fails has its cause and its fix.

pyinfra's own offers a single IdentityFile, fails at one that is missing, and logs a password.
"""

import os
import shlex
from collections.abc import Callable
from typing import Any

import paramiko

from inferfleet.errors import Failure, one_of
from inferfleet.steps.rpc.connection import tune_transport
from inferfleet.steps.ssh.agent import SIGN_SECONDS, NotSigned
from inferfleet.steps.ssh.host_keys import (
    host_key_name,
    load_host_key,
    record_host_key,
    refuse_if_revoked,
)
from inferfleet.steps.ssh.keys import explain_lock, locked_keys, offers
from inferfleet.steps.ssh.routes import Route
from inferfleet.steps.ssh.sockets import ProxyCommand, Unreachable, where
from inferfleet.steps.ssh.terminal import ask_secret, has_terminal

# A key that one host has accepted is the first that the others are offered.
_accepted: set[bytes] = set()


class Denied(Failure):
    """No key was accepted. One that has a passphrase might be."""


def log_in(route: Route, dial: Callable[[], Any], timeout: float) -> paramiko.SSHClient:
    """`dial` gives a new socket."""
    login = _Login(route)
    while True:
        client, sock = paramiko.SSHClient(), dial()
        # The client knows no host, so it asks this of each.
        client.set_missing_host_key_policy(login)
        try:
            client.connect(
                route.address,
                route.port,
                route.user,
                sock=sock,
                timeout=timeout,
                banner_timeout=timeout + 5,
                auth_timeout=SIGN_SECONDS,
                transport_factory=login.transport,
                auth_strategy=login,  # type: ignore[arg-type]
            )
        except (paramiko.SSHException, OSError, EOFError) as error:
            transport = client.get_transport()
            waited = timeout if transport and transport.is_active() else None
            raise _explain(route, sock, error, waited) from None
        finally:
            if not login.is_logged_in:
                client.close()
                sock.close()
        if login.is_logged_in:
            return client


class _Login(paramiko.MissingHostKeyPolicy):
    """Goes on with the keys that are left, when a server hangs up after its MaxAuthTries."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self.is_logged_in = False
        self._offers = offers(route)
        if not (self._offers or route.password) and (locked := locked_keys(route)):
            # Without trying, since failed logins get an address banned.
            raise Denied(explain_lock(locked[0]))
        self._place = route.host_key_place
        self._tried: list[str] = []
        self._tried_files: set[str | None] = set()
        self._methods = ["publickey", "password"]
        self._has_first_factor = False
        self._password = route.password

    def transport(self, sock: Any, **options: Any) -> paramiko.Transport:
        """It asks for a type of host key that is known, or another would look like a change."""
        transport = paramiko.Transport(sock, **options)
        known = {key.get_name() for key in load_host_key(self.route.all_known_hosts, *self._place)}
        known |= {"rsa-sha2-512", "rsa-sha2-256"} if "ssh-rsa" in known else set()
        security = transport.get_security_options()
        security.key_types = sorted(security.key_types, key=lambda kind: kind not in known)
        return transport

    def missing_host_key(self, client: Any, hostname: str, key: paramiko.PKey) -> None:
        route, files = self.route, self.route.all_known_hosts
        name = host_key_name(*self._place)
        refuse_if_revoked(files, route.revocations, name, key)
        if key in (known := load_host_key(files, *self._place)):
            return
        if known:
            forget = shlex.join(["ssh-keygen", "-f", files[0], "-R", name])
            host = f"server {name}" if route.is_bastion else name
            raise Failure(
                f"Host key for {host} does not match, so someone may be listening in. "
                f"If it was reinstalled, run: {forget}"
            )
        if route.is_strict:
            raise Failure(
                f"No host key for {name} is in {files[0]}, and StrictHostKeyChecking is on. "
                f"Add it, if its fingerprint is {key.fingerprint}."
            )
        record_host_key(files, name, key)

    def authenticate(self, transport: paramiko.Transport) -> None:
        user = self.route.user
        if not (self._offers or self._tried or self._password):
            self._try(transport.auth_none, user)
        while self._offers and "publickey" in self._methods and not self.is_logged_in:
            public = min(self._offers, key=lambda public: public not in _accepted)
            offer = self._offers.pop(public)
            self._tried.append(offer.label)
            self._tried_files.add(offer.path)
            try:
                self._try(transport.auth_publickey, user, offer)
            except NotSigned:
                self._tried[-1] += " (with which nothing could be signed)"
            if self.is_logged_in:
                _accepted.add(public)
            elif not transport.is_active() and (self._offers or self._password):
                return
        if self._password and not self.is_logged_in:
            self._tried.append("the password")
            self._try(transport.auth_password, user, self._password)
        if self._asks_questions and not self.is_logged_in and has_terminal():
            self._try(transport.auth_interactive, user, self._answer)
        if not self.is_logged_in:
            raise Denied(self._refusal())
        tune_transport(transport)

    @property
    def _asks_questions(self) -> bool:
        return self._has_first_factor and "keyboard-interactive" in self._methods

    def _try(self, method: Callable[..., list[str]], *arguments: Any) -> None:
        try:
            still_wanted = method(*arguments)
        except paramiko.BadAuthenticationType as error:
            self._methods = error.allowed_types
        except paramiko.AuthenticationException as error:
            # paramiko has no type for this.
            if "timeout" in str(error):
                raise
        else:
            self.is_logged_in = not still_wanted
            self._methods, self._has_first_factor = still_wanted, True

    def _answer(self, title: str, text: str, prompts: list[tuple[str, bool]]) -> list[str]:
        lead = " ".join(filter(None, [f"[{self.route.name}]", title.strip(), text.strip()]))
        return [ask_secret(f"{lead} {prompt}") for prompt, _ in prompts]

    def _refusal(self) -> str:
        route, methods = self.route, one_of(self._methods or ["nothing"])
        if self._has_first_factor:
            fix = "Run this on a terminal, and answer it." if self._asks_questions else ""
            return f"it wants a second factor from {route.user}: {methods}. {fix}".strip()
        if "publickey" not in self._methods and not self._password:
            return f"it accepts no key, only {methods}. Run pyinfra with --ssh-password-prompt."
        if self._tried:
            cause = f"it refused {', '.join(dict.fromkeys(self._tried))} for the user {route.user}."
        elif route.keys:
            cause = "there is no key to offer."
        else:
            cause = "there is no key to offer, in ~/.ssh or in an ssh-agent."
        if locked := locked_keys(route):
            return f"{cause} And {explain_lock(locked[0])}"
        for path in (path for path in route.keys if path not in self._tried_files):
            fault = (
                "holds no private key that can be read" if os.path.exists(path) else "is missing"
            )
            cause += f" {path} {fault}."
        names = "User and IdentityFile in ~/.ssh/config"
        names = names if route.is_bastion else f"ssh.user and ssh.key, or {names}"
        return f"{cause} Check {names}, and the user's authorized_keys."


def _explain(route: Route, sock: Any, error: Exception, waited: float | None) -> Failure:
    if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
        return Failure(f"{error}. Allow more algorithms in its sshd_config.")
    if isinstance(sock, ProxyCommand):
        what = f"timed out after {waited:g} s" if waited else "has ended"
        if said := sock.last_words().removesuffix("."):
            what += f": {said}"
        # Never the command itself, which may hold a password.
        return Unreachable(f"its ProxyCommand {what}. Try it with ssh -v.")
    port = where(route)
    if waited:
        cause = f"no SSH login on {port} within {waited:g} s"
        return Unreachable(f"{cause}. Check the port and its sshd.")
    return Unreachable(f"{port} hung up before the login. Check the port, and its sshd's log.")
