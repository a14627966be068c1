"""Which bytes that leave a server show that its model is at work."""

import socket
import time
from dataclasses import replace

import pytest

from inferfleet.probe.host import replies
from inferfleet.probe.host.traffic import OUR_SEGMENT_SIZE, Connection

ASKED = Connection(8000, 50_000, False, 1448, 9000, 3000, bytes_sent=0, bytes_received=300)
OURS = replace(ASKED, is_within_host=True, segment_size=OUR_SEGMENT_SIZE)
STREAMING = replace(ASKED, bytes_sent=900, ms_since_sent=200)
ANSWERED = replace(ASKED, bytes_sent=40_000, ms_since_sent=2990)
SILENT = replace(ASKED, bytes_sent=150, ms_since_received=14_000, ms_since_sent=13_990)


@pytest.mark.parametrize(
    ("case", "before", "sent", "received", "is_output"),
    [
        ("a whole reply, after a wait", ASKED, 400, 1, True),
        ("that, and the client's next request", ASKED, 400, 300, True),
        ("one short token of a stream", STREAMING, 46, 0, True),
        ("a first token, long after the head", SILENT, 220, 0, True),
        ("a ping", SILENT, 51, 0, False),
        ("the head of a new stream", replace(ASKED, ms_since_received=1), 150, 0, False),
        ("another scrape on a kept connection", ANSWERED, 40_000, 200, False),
        ("a client that gives up", STREAMING, 1, 1, False),
        ("an error for the watchdog itself", OURS, 400, 1, False),
        ("a late first request", replace(ASKED, bytes_received=0), 400, 1, False),
    ],
)
def test_output(case, before, sent, received, is_output):
    totals = {
        "bytes_sent": before.bytes_sent + sent,
        "bytes_received": before.bytes_received + received,
    }

    assert replies.is_output(before, replace(before, **totals)) == is_output, case


@pytest.mark.parametrize("reply", [b"a whole reply " * 20, b""], ids=["answered", "abandoned"])
def test_the_kernel_tells_of_a_connection_that_ends_between_two_looks(monkeypatch, reply):
    monkeypatch.setattr(replies, "WAITED_MS", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        served, _ = server.accept()
        with replies.watching_output(server.getsockname()[1]) as has_output:
            client.sendall(b"a request")
            served.recv(100)
            assert not has_output()

            served.sendall(reply)
            client.recv(len(reply))
            client.close()
            served.close()
            # The kernel tells of it from a queue of its own.
            time.sleep(0.2)

            assert has_output() == bool(reply)
