"""The watchdog's port, which answers HAProxy's agent checks, Prometheus and other ranks.

An agent check is one line, "SERVICE REPLICA", and its answer is "up" or "down".
The hosts of one replica, and no others, may ask each other for /rank/SERVICE and /cards/SERVICE.
"""

from __future__ import annotations

import ipaddress
import json
import socket
import threading
from contextlib import suppress
from itertools import takewhile
from typing import BinaryIO
from urllib.parse import urlsplit

from inferfleet.agent.watchdog.metrics import Exporter, Page
from inferfleet.agent.watchdog.ranks import RankWatch

PATIENCE = 5
MAX_LINE, MAX_HEADERS = 8192, 100
# So that a flood of connections cannot take the host's memory.
MAX_CLIENTS = 128


class Listener:
    def __init__(self, bind: str, port: int, exporter: Exporter) -> None:
        both = not bind and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self.socket = socket.create_server((bind, port), family=family, dualstack_ipv6=both)
        # So that an agent check has arrived by the time that it is accepted, and needs no thread.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, PATIENCE)
        self.exporter, self._room = exporter, threading.Semaphore(MAX_CLIENTS)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _accept(self) -> None:
        while self.socket.fileno() >= 0:
            with suppress(OSError, ValueError):
                self._take(*self.socket.accept())

    def _take(self, client: socket.socket, peer: tuple[str, int]) -> None:
        with client:
            first = client.recv(MAX_LINE, socket.MSG_DONTWAIT | socket.MSG_PEEK)
            if not first.startswith(b"GET /"):
                name, replica = client.recv(MAX_LINE).decode().split()
                watch = self.exporter.watches.get((name, int(replica)))
                client.send(b"up\n" if not watch or watch.may_have_requests else b"down\n")
            elif self._room.acquire(blocking=False):
                arguments = (client.dup(), peer[0])
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, client: socket.socket, peer: str) -> None:
        address = ipaddress.ip_address(peer.removeprefix("::ffff:").partition("%")[0])
        try:
            with suppress(OSError, ValueError), client, client.makefile("rb") as request:
                client.settimeout(PATIENCE)
                url = urlsplit(request.readline(MAX_LINE).decode().split()[1])
                authority = _host_header(request)
                page = self._for_a_rank(url.path, str(address))
                status, kind, body = page or self.exporter.page(url, address, authority)
                head = f"HTTP/1.0 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}"
                client.sendall(f"{head}\r\n\r\n".encode() + body)
        finally:
            self._room.release()

    def _for_a_rank(self, path: str, peer: str) -> Page | None:
        page, _, name = path.removeprefix("/").partition("/")
        watch = self.exporter.watches.get((name, 0))
        if not (isinstance(watch, RankWatch) and peer in watch.peers.rank["addresses"]):
            return None
        read = {"rank": watch.report, "cards": watch.read_cards}.get(page)
        return read and ("200 OK", "application/json", json.dumps(read()).encode())


def _host_header(request: BinaryIO) -> str:
    lines = takewhile(bytes.strip, (request.readline(MAX_LINE) for _ in range(MAX_HEADERS)))
    headers = dict(line.decode().lower().partition(":")[::2] for line in lines)
    return headers.get("host", "").strip()
