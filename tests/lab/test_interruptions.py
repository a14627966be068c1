"""A few of the faults of tests/soak."""

import pytest

from tests.support.faults import Case, survive

pytestmark = pytest.mark.lab


def test_one_rerun_ends_on_one_proved_release(pool):
    pool.release("old")
    pool.serve()

    assert survive(pool, Case("kill", "measure", host=2, is_bad=True, delay=0)) == -9
    assert survive(pool, Case("cut", "wait", host=1, is_bad=False, delay=0)) == 0
    survive(pool, Case("reboot", "start", host=1, is_bad=False, delay=0.02))
