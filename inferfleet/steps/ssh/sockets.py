"""What a login runs over: a socket, or a ProxyCommand."""

import atexit
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

from inferfleet.errors import Failure
from inferfleet.steps.ssh.config import shell_argv
from inferfleet.steps.ssh.routes import Route


class Unreachable(Failure):
    """Another try may go better: a busy sshd hangs up at random."""


def where(route: Route) -> str:
    """Without the address if that is the host's name, so that equal failures fold into one."""
    is_own_name = route.address == route.name.lower()
    return f"port {route.port}" if is_own_name else f"port {route.port} of {route.address}"


def open_socket(route: Route, timeout: float) -> socket.socket:
    try:
        sock = socket.create_connection((route.address, route.port), timeout)
    except (socket.gaierror, UnicodeError):
        name = "its name" if route.address == route.name.lower() else f"the name {route.address}"
        fix = "Check the spelling and DNS, or set HostName in ~/.ssh/config."
        raise Unreachable(f"{name} is unknown. {fix}") from None
    except TimeoutError:
        fix = "Check that the host is up, and whether it requires a VPN or a ProxyJump."
        raise Unreachable(f"{where(route)} timed out after {timeout:g} s. {fix}") from None
    except ConnectionRefusedError:
        setting = "Port in ~/.ssh/config" if route.is_bastion else "ssh.port"
        fix = f"Start sshd there, or correct {setting}."
        raise Unreachable(f"{where(route)} refused the connection. {fix}") from None
    except OSError as error:
        fix = "Check that the host is up, and the route."
        raise Unreachable(f"{where(route)} is out of reach: {error.strerror}. {fix}") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


class ProxyCommand:
    """paramiko's own uses no shell, spins once the command has ended, and hides what it said."""

    def __init__(self, command: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            theirs.setblocking(True)
            end = theirs.fileno()
            argv = shell_argv(f"exec {command}")
            try:
                self._process = subprocess.Popen(argv, stdin=end, stdout=end, stderr=self._errors)
            except OSError as error:
                raise Failure(f"its ProxyCommand cannot be run: {error}. Correct SHELL.") from None
        # Some, such as nc, outlive the end of their input.
        atexit.register(self.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    def last_words(self) -> str:
        self._errors.seek(0)
        return " ".join(self._errors.read().decode(errors="replace").strip().splitlines()[-2:])

    def close(self) -> None:
        atexit.unregister(self.close)
        self._socket.close()
        with suppress(OSError):
            self._process.terminate()
