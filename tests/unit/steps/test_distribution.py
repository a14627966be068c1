"""Whom a host turns to, when the source that it waits for is kept busy."""

from collections import Counter
from types import SimpleNamespace

import gevent
import pytest

from inferfleet.steps.install import distribution

STILL_WAITING = "still waiting"


class Plan:
    def __init__(self, uploaded=0, may_reboot=False):
        self.host = SimpleNamespace(name="node")
        self.received = Counter(controller=uploaded)
        self.may_reboot = may_reboot


def source(passing, meanwhile=lambda: None, turns=3):
    """What a host has chosen when its patience has run out a few times. None is the controller."""
    waits = iter(range(turns))

    def wait(seconds):
        if next(waits, None) is None:
            raise gevent.GreenletExit(STILL_WAITING)
        meanwhile()
        return False

    passing.changed = SimpleNamespace(wait=wait)
    try:
        return passing._wait_for_source(Plan(), set())
    except gevent.GreenletExit:
        return STILL_WAITING


def test_a_busy_holder_takes_on_a_second_host_and_no_third():
    holder = Plan()
    passing = distribution._Distribution(None, [holder], Counter({holder: 1}))

    assert source(passing, turns=0) == STILL_WAITING
    assert source(passing) is holder
    passing.sending[holder] = 2
    assert source(passing) == STILL_WAITING


def test_a_host_that_may_reboot_is_no_source():
    assert source(distribution._Distribution(None, [Plan(may_reboot=True)])) is None


@pytest.mark.parametrize(
    ("uploads", "sent", "speed", "chosen"),
    [
        pytest.param(1, 1000, 10**5, None, id="it crawls"),
        pytest.param(1, 1000, 10**7, STILL_WAITING, id="it is quick"),
        pytest.param(1, 0, 0, STILL_WAITING, id="the controller is still downloading"),
        pytest.param(2, 1000, 10**5, STILL_WAITING, id="two crawl"),
    ],
)
def test_the_controller_sends_a_second_copy_only_if_the_first_crawls(uploads, sent, speed, chosen):
    first, *others = (Plan(sent) for _ in range(uploads))
    passing = distribution._Distribution(None, [], uploads=dict.fromkeys([first, *others], 0))

    def go_on():
        first.received["controller"] += speed * distribution.PATIENCE_SECONDS

    assert source(passing, go_on) == chosen
