"""Tells a model's output from the other bytes that leave a server's sockets.

A server that hangs still answers its health route, begins each stream with a head, and may keep
streams alive with pings. What it no longer does is answer a request that has had to wait.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from inferfleet.probe.host.traffic import Connection, hearing_closures, open_connections

# Whatever needs no model has been sent by then.
WAITED_MS = 500
# A ping is shorter than this, and comes after a longer silence than a token does.
PING_BYTES, TOKEN_GAP_MS = 100, 5000


def is_output(before: Connection, now: Connection) -> bool:
    """Between two looks at one connection. Its end counts as a byte in each direction."""
    sent = now.bytes_sent - before.bytes_sent
    is_same_request = now.bytes_received - before.bytes_received <= 1
    if before.is_ours or not before.bytes_received or before.ms_since_received < WAITED_MS:
        return False
    if not (is_same_request or before.waits):
        return False
    return sent > PING_BYTES or (sent > 1 and before.ms_since_sent < TOKEN_GAP_MS)


@contextmanager
def watching_output(port: int) -> Iterator[Callable[[], bool | None]]:
    """Gives a function: has output left since it was last called? None if the kernel won't say."""
    known: dict[int, Connection] = {}
    with ExitStack() as stack:
        # A reply that is not streamed may be sent and closed between two looks.
        closed: Callable[[], Iterable[Connection]] = list
        with suppress(OSError):
            closed = stack.enter_context(hearing_closures())

        def has_output() -> bool | None:
            try:
                now = [one for one in open_connections() if one.port == port]
                ended = [one for one in closed() if one.port == port]
            except (OSError, struct.error):
                return None
            pairs = ((known.get(one.peer_port), one) for one in (*ended, *now))
            found = any(before and is_output(before, one) for before, one in pairs)
            known.clear()
            known.update((one.peer_port, one) for one in now)
            return found

        yield has_output
