"""Readiness, against the scripted engine."""

import asyncio
import subprocess
import sys

import pytest

from inferfleet.errors import Failure
from inferfleet.probe.client import Client, Dialect
from inferfleet.probe.endpoint import Endpoint
from inferfleet.probe.ready import wait_until_generating
from tests.support.controller import ENGINE, free_port

FIXED = {"ignore_eos": True}


@pytest.fixture
def engine(tmp_path):
    processes = []

    def start(*flags, env=None):
        port = free_port()
        argv = [sys.executable, ENGINE, "--port", str(port), *flags]
        processes.append(subprocess.Popen(argv, cwd=tmp_path, env=env))
        return Endpoint("127.0.0.1", port)

    yield start
    for process in processes:
        process.kill()
        process.wait()


def ready(endpoint, timeout=30):
    return asyncio.run(wait_until_generating(endpoint, FIXED, {}, timeout, lambda text: None))


@pytest.mark.parametrize(
    ("flags", "dialect"),
    [
        (["--load-seconds", "0.3"], Dialect("scripted", fixed_length=FIXED)),
        (["--chat-only", "--strict"], Dialect("scripted", chat=True)),
    ],
)
def test_readiness_learns_what_the_server_accepts(engine, flags, dialect):
    assert ready(engine(*flags)) == dialect


def test_a_healthy_server_that_generates_nothing_is_not_ready(engine):
    with pytest.raises(Failure, match="reports healthy but has generated nothing"):
        ready(engine("--hang"), timeout=2)


def test_a_refused_key_is_not_waited_out(engine):
    with pytest.raises(Failure, match="HTTP 401"):
        ready(engine(env={"API_KEY": "sesame"}), timeout=3600)


def test_a_silent_stream_becomes_a_failed_record(engine):
    endpoint = engine("--per-token", "0.3")
    client = Client(endpoint, ready(endpoint), patience=0.1)

    assert asyncio.run(client.generate("a", 2)).error == "nothing arrived for 0.1 s"


def test_a_wait_can_be_called_off_at_any_moment(caplog):
    """One that went on after its engine had died would keep the host down until the timeout."""
    endpoint = Endpoint("127.0.0.1", free_port())

    async def is_called_off(turns):
        task = asyncio.ensure_future(wait_until_generating(endpoint, {}, {}, 1, lambda text: None))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return task.cancelled()

    assert [turns for turns in range(30) if not asyncio.run(is_called_off(turns))] == []
    assert not caplog.text
