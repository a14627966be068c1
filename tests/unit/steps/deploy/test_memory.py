"""The fleet in memory keeps to the real agent's requests, and disturbs no other test."""

import inspect
import os
import signal
import sys
import time

import gevent
import pytest
from gevent import monkey
from gevent._hub_local import get_loop

from tests.support.memory.agent import REAL, Modelled, real_handler

MODELLED = [name for name in vars(Modelled) if not name.startswith("_")]


@pytest.mark.parametrize("request_name", MODELLED)
def test_a_modelled_request_takes_what_its_real_handler_takes(request_name):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    modelled = getattr(Modelled(host=None), request_name)

    assert parameters(modelled) == parameters(real_handler(request_name))
    assert request_name not in REAL


def test_a_run_leaves_this_process_as_it_was(serving):
    def process():
        streams = sys.stdout, sys.stderr, len(os.listdir("/dev/fd"))
        handlers = signal.getsignal(signal.SIGINT), time.monotonic, gevent.get_hub()
        return os.getcwd(), dict(os.environ), streams, handlers

    fleet = serving()
    gevent.get_hub()
    before = process()

    fleet.release("new")
    fleet.at("set_proof", fleet.kill, nth=2)
    fleet.serve(status=-9)

    assert process() == before
    assert get_loop() is None or hasattr(get_loop(), "io"), "the next hub could use no socket"
    assert not monkey.is_anything_patched()
