"""A fault at a seeded point of a rollout over replicas of two hosts, and then one rerun."""

import pytest

from tests.support.memory import faults

pytestmark = pytest.mark.long


@pytest.mark.parametrize("case", faults.cases()[:: len(faults.cases()) // 7], ids=str)
def test_one_rerun_converges_and_no_releases_mix(serving, case):
    faults.survive(serving(4, gateway=True, per_replica=2), case)
