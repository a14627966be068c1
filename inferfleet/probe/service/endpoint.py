"""How to reach a server: as a rule, one replica from its own host."""

from __future__ import annotations

import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

from inferfleet.probe.layout import Layout, ServiceFolder
from inferfleet.probe.records import is_worker, listens

if TYPE_CHECKING:
    # A host's Python may have been built without it.
    import ssl

HEALTH_TIMEOUT = 5
AT_ONCE_SECONDS = 2
MAX_HEADERS = 100
MAX_REPLY = 1 << 20
# Every kind of server takes this, one that wants token ids too.
SHORT_PROMPT = "1, 1000, 2000"
USUAL_BASE = "/v1"
# The API of each task that generates nothing.
TASK_APIS = {"embed": "embeddings", "rerank": "rerank"}
# The client sets these itself. field_problem says what the user may do to them.
RESERVED_FIELDS = ("model", "prompt", "messages", "max_tokens", "stream", "stream_options", "n")

_OK = re.compile(rb"HTTP/1\.[01] 200\b")
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    health_route: str = "/v1/models"
    key: str | None = field(default=None, repr=False)
    # For a server that a URL names: its name, the path before each route, and how to trust it.
    name: str | None = None
    prefix: str = ""
    tls: ssl.SSLContext | None = None
    # What stands in OpenAI's routes in place of /v1.
    base_path: str = USUAL_BASE

    @property
    def origin(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.authority}"

    @property
    def authority(self) -> str:
        return authority(self.name or self.address, self.port)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}


def under(base_path: str, route: str) -> str:
    """One of OpenAI's routes, on a server with that base path. Any other route stays as it is."""
    if not route.startswith(f"{USUAL_BASE}/"):
        return route
    return base_path.rstrip("/") + route.removeprefix(USUAL_BASE)


def field_problem(key: str, value: Any) -> str | None:
    """Why the user cannot add this field to every request."""
    if key == "model":
        return None if value and isinstance(value, str) else "model takes an id, as text."
    if key == "stream_options":
        return None if value is None else f"inferfleet sets {key} itself. Only null drops it."
    return f"inferfleet sets {key} itself. Remove it." if key in RESERVED_FIELDS else None


@cache
def replica_tls() -> ssl.SSLContext | None:
    """A replica is reached by an address, and not by a name that its certificate could have.

    None if this Python has no TLS, so that such a host can still be surveyed and put back.
    """
    try:
        import ssl
    except ImportError:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def endpoints(service: ServiceFolder) -> list[Endpoint]:
    """One for each replica of the current release. A worker has none."""
    manifest = service.manifest()
    if not manifest or not listens(manifest) or is_worker(manifest):
        return []
    address = own_address(manifest["bind"])
    key = service.secrets().get(manifest["key_variable"])
    tls = replica_tls() if manifest.get("tls") else None
    base = manifest.get("base_path", USUAL_BASE)
    return [
        Endpoint(address, port, manifest["health_route"], key, tls=tls, base_path=base)
        for port in manifest["ports"]
    ]


def is_healthy(endpoint: Endpoint) -> bool:
    """Ask the health route, which runs no model, so this puts no load on a server."""
    with suppress(OSError), _request(endpoint, "GET", endpoint.health_route) as reply:
        status = reply.readline(1000)
        # A server logs an error if the rest of its head has nowhere to go.
        all(line.strip() for line in islice(reply, MAX_HEADERS))
        return bool(_OK.match(status))
    return False


def get(endpoint: Endpoint, route: str) -> bytes:
    """The body of a short reply that is not chunked. Empty unless its status is 200."""
    with _request(endpoint, "GET", route) as reply:
        head, _, body = reply.read(MAX_REPLY).partition(b"\r\n\r\n")
    return body if _OK.match(head) else b""


def are_healthy(endpoints: Sequence[Endpoint]) -> list[bool]:
    return _ask_all(is_healthy, endpoints, HEALTH_TIMEOUT)


def answer_at_once(layout: Layout, name: str, route: str, body: dict[str, Any]) -> list[bool]:
    """Whether each replica answers this request soon and well. One that does not may be busy."""

    def answers(endpoint: Endpoint) -> bool:
        path, content = under(endpoint.base_path, route), json.dumps(body)
        with suppress(OSError), _request(endpoint, "POST", path, content) as reply:
            whole = reply.read(MAX_REPLY)
            return bool(_OK.match(whole)) and b'"error"' not in whole
        return False

    return _ask_all(answers, endpoints(layout.service(name)), AT_ONCE_SECONDS)


def _ask_all(
    question: Callable[[Endpoint], bool], endpoints: Sequence[Endpoint], seconds: float
) -> list[bool]:
    """All at once, so that servers that hang, or send a byte at a time, take one timeout in all."""
    found = [False] * len(endpoints)

    def ask(index: int) -> None:
        found[index] = question(endpoints[index])

    threads = [threading.Thread(target=ask, args=(i,), daemon=True) for i in range(len(found))]
    end = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, end - time.monotonic()))
    return list(found)


@contextmanager
def _request(endpoint: Endpoint, method: str, route: str, body: str = "") -> Iterator[BinaryIO]:
    """By hand, as importing http.client would take a fifth of a survey's time."""
    headers = {"Host": endpoint.authority, "Connection": "close", **endpoint.headers}
    if body:
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
    lines = [f"{method} {route} HTTP/1.1", *map(": ".join, headers.items()), "", body]
    with _connect(endpoint) as connection:
        connection.sendall("\r\n".join(lines).encode())
        with connection.makefile("rb") as reply:
            yield reply


def _connect(endpoint: Endpoint) -> socket.socket:
    # As bytes, it needs no codec for international names.
    address = (endpoint.address.encode(), endpoint.port)
    plain = socket.create_connection(address, HEALTH_TIMEOUT)  # type: ignore[arg-type]
    return endpoint.tls.wrap_socket(plain, server_hostname=endpoint.name) if endpoint.tls else plain


def own_address(bind: str) -> str:
    """Where a host reaches a server of its own that listens on `bind`."""
    return _LOOPBACK.get(bind, bind)


def authority(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def in_use(port: int) -> str:
    return f"port {port} is in use"


def bind_error(address: str, port: int) -> int | None:
    """The errno, if nothing could listen there. Binding finds a server that is still starting."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        return error.errno or errno.EINVAL
    return None


def explain_port(address: str, port: int, error: int | None) -> str | None:
    if not error:
        return None
    if error == errno.EADDRINUSE:
        return in_use(port)
    return f"nothing can listen on {authority(address, port)} ({os.strerror(error)})"


def port_problem(address: str, port: int) -> str | None:
    return explain_port(address, port, bind_error(address, port))
