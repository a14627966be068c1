"""Passes a store's items from host to host, over TLS.

Both ends show the certificate that the controller made for this run, and trust no other. It is
held in memory, and the listening socket closes with the agent.

A request is a line of JSON: {"store", "item", "files": [[name, offset], ...]}. The files follow.
"""

from __future__ import annotations

import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from inferfleet.agent.host.files import BLOCK
from inferfleet.agent.rpc.wire import Meter
from inferfleet.agent.storage.store import PartialDownload, check_name
from inferfleet.probe.errors import Failure
from inferfleet.probe.layout import MARKER, STORES, Layout

if TYPE_CHECKING:
    import ssl

CONNECT_SECONDS = 5
# A receiver that resumes first hashes what it has, which for one large file takes a while.
SILENCE_SECONDS = 600


def share(layout: Layout, credential: str) -> int:
    """Serve this host's stores until the agent ends, and return the port."""
    context = _context(credential, is_server=True)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both)

    def accept() -> None:
        while True:
            arguments = (layout, context, listener.accept()[0])
            threading.Thread(target=_answer, args=arguments, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])


def pull(layout: Layout, store: str, item: str, address: str, port: int, credential: str) -> int:
    """Get what the draft lacks from another host, and count the bytes."""
    draft = PartialDownload(layout, store, item)
    missing = draft.missing()
    meter = Meter(f"from {address}", draft.size_of(missing))
    try:
        plain = socket.create_connection((address, port), CONNECT_SECONDS)
        peer = _context(credential, is_server=False).wrap_socket(plain)
    except OSError as error:
        raise Failure(f"cannot connect to its port {port}: {error}.") from None
    with peer, peer.makefile("rb") as stream:

        def blocks(size: int) -> Iterator[bytes]:
            while size and (block := stream.read(min(size, BLOCK))):
                size -= len(block)
                yield block

        peer.settimeout(SILENCE_SECONDS)
        request = {"store": store, "item": item, "files": list(missing.items())}
        peer.sendall(json.dumps(request).encode() + b"\n")
        draft.receive(missing, lambda size: meter.count(blocks(size)))
    return meter.done


def _answer(layout: Layout, context: ssl.SSLContext, plain: socket.socket) -> None:
    """At any fault it hangs up, and the other end asks elsewhere."""
    plain.settimeout(CONNECT_SECONDS)
    with suppress(OSError, ValueError, Failure), plain:
        peer = context.wrap_socket(plain, server_side=True)
        with peer, peer.makefile("rb") as stream:
            peer.settimeout(SILENCE_SECONDS)
            request = json.loads(stream.readline())
            check_name(request["item"])
            folder = layout.stored(request["store"], request["item"])
            if request["store"] not in STORES or not (folder / MARKER).exists():
                return
            for name, offset in request["files"]:
                check_name(name)
                with (folder / name).open("rb") as file:
                    file.seek(offset)
                    while block := file.read(BLOCK):
                        peer.sendall(block)


def _context(credential: str, is_server: bool) -> ssl.SSLContext:
    try:
        import ssl
    except ImportError:
        raise Failure("its Python was built without ssl.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    # OpenSSL takes a key only from a file, so this is one that has no name.
    with open(os.memfd_create("credential"), "w") as file:
        file.write(credential)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(f"/proc/self/fd/{file.fileno()}")
    return context
