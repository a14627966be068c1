"""Every wait for a host or an engine ends."""

import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import gevent
import pytest
from gevent.event import Event

from inferfleet.errors import Failure
from inferfleet.probe.service import endpoint
from inferfleet.steps.context import agent_client
from inferfleet.steps.deadline import Deadline, Overdue
from inferfleet.steps.rpc import connection
from inferfleet.steps.rpc.connection import Connection, ConnectionLost


def test_a_deadline_ends_a_wait_that_catches_failures():
    with pytest.raises(Overdue, match="raise --timeout"), Deadline(0.01).limit(), suppress(Failure):
        Event().wait(60)


@pytest.mark.parametrize(
    ("asked", "hosts", "seconds"), [(None, 3, 60), (None, 200, 200), ("5", 200, 5)]
)
def test_a_large_fleet_gets_longer(asked, hosts, seconds):
    (deadline := Deadline()).begin(asked, hosts)

    assert deadline.seconds == seconds


@pytest.mark.parametrize("asked", ["soon", "0", "nan", "inf", ""])
def test_a_timeout_is_a_number_of_seconds(asked):
    with pytest.raises(Failure, match="is no number of seconds"):
        Deadline().begin(asked, 1)


class Stuck:
    """As paramiko is when its socket is full: it takes a timeout for a reason to try again."""

    def settimeout(self, seconds):
        pass

    def sendall(self, *_, **__):
        while True:
            try:
                gevent.sleep(60)
            except TimeoutError:
                continue

    open_session = sendall


def test_a_peer_that_takes_nothing_is_a_lost_link(monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.01)
    monkeypatch.setattr(connection, "tune_transport", lambda transport: None)

    with pytest.raises(ConnectionLost, match="nothing came"):
        Connection(Stuck(), None).send(b"request")
    with pytest.raises(ConnectionLost):
        Connection.over_ssh(Stuck(), "true")


def test_a_frozen_host_is_given_up_on_two_minutes_after_it_was_last_heard(monkeypatch, caplog):
    clock = SimpleNamespace(now=1000)

    def wait(seconds):
        clock.now += seconds

    def fall_silent(_):
        wait(connection.SILENCE_SECONDS)
        raise ConnectionLost("the connection was lost.")

    monkeypatch.setattr(agent_client, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(agent_client, "gevent", SimpleNamespace(sleep=wait))
    # Its kernel takes the connection, and the login then times out.
    monkeypatch.setattr(agent_client, "reconnect", lambda host: wait(15))
    ours = agent_client.Agent(SimpleNamespace(name="h", print_prefix="[h] ", connector=None), "run")
    ours._connection, ours._wants_lock = SimpleNamespace(heard=0, close=lambda: None), True
    ours.persevere()

    # The steps that follow must not each wait for it again.
    for _ in range(5):
        with pytest.raises(ConnectionLost):
            ours.converse(fall_silent, needs_all_code=False)

    assert 120 <= clock.now - 1000 <= 135
    assert caplog.messages == ["[h] the connection was lost. Connecting again."]


def test_health_routes_are_asked_at_once():
    """Neither server answers until both have been asked."""
    both = threading.Barrier(2)

    def answer(server):
        with server, server.accept()[0] as client:
            client.recv(1000)
            both.wait(60)
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")

    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    places = [endpoint.Endpoint(*server.getsockname(), "/health", None) for server in servers]
    for server in servers:
        threading.Thread(target=answer, args=(server,), daemon=True).start()

    assert endpoint.are_healthy(places) == [True, True]
