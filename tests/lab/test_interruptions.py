"""A few of the faults of tests/soak, and who may deploy after one."""

import pytest

from tests.support.faults import Case, survive

pytestmark = pytest.mark.lab


def test_one_rerun_ends_on_one_proved_release(pool):
    pool.release("old")
    pool.serve()

    assert survive(pool, Case("kill", "measure", host=2, is_bad=True, delay=0)) == -9
    assert survive(pool, Case("cut", "wait", host=1, is_bad=False, delay=0)) == 0
    survive(pool, Case("reboot", "start", host=1, is_bad=False, delay=0.02))


def test_a_silent_controller_loses_its_lock_and_does_no_harm_when_it_wakes(pool):
    pool.release("old")
    pool.serve()

    assert survive(pool, Case("freeze", "warm up", host=0, is_bad=False, delay=0)) == 1
