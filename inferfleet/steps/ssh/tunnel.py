"""Lets a program on the controller reach a port that only a host itself can."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import gevent
import paramiko
from gevent.server import StreamServer
from pyinfra.api import Host

from inferfleet.fleet import LOCAL
from inferfleet.probe.service.endpoint import authority
from inferfleet.steps.ssh import transport_of

_End = socket.socket | paramiko.Channel


@contextmanager
def tunnel(host: Host, address: str, port: int) -> Iterator[str]:
    """Yields ADDRESS:PORT on the controller's loopback, as `ssh -L` would."""
    if host.name == LOCAL:
        yield authority(address, port)
        return

    def connect(client: socket.socket, peer: tuple[str, int]) -> None:
        with suppress(OSError, paramiko.SSHException):
            channel = transport.open_channel("direct-tcpip", (address, port), peer)
            with closing(channel):
                copies = [
                    gevent.spawn(_copy, client, channel),
                    gevent.spawn(_copy, channel, client),
                ]
                gevent.wait(copies, count=1)
                gevent.killall(copies)

    transport, server = transport_of(host), StreamServer(("127.0.0.1", 0), connect)
    server.start()
    try:
        yield authority("127.0.0.1", server.socket.getsockname()[1])
    finally:
        server.stop()


def _copy(source: _End, target: _End) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
