"""The seeded faults on replicas of two hosts: every case in memory, and fewer in the lab."""

import pytest

from tests.support import faults
from tests.support.lab import wait_until
from tests.support.memory import faults as in_memory
from tests.support.pool import Pool
from tests.unit.steps.deploy.conftest import _served, folder, serving

__all__ = ["_served", "folder", "serving"]


@pytest.fixture(scope="module")
def fleet(all_hosts, tmp_path_factory):
    made = Pool(tmp_path_factory.mktemp("soak"), all_hosts, per_replica=2)
    yield made
    made.clear_away()


@pytest.mark.parametrize("case", in_memory.cases(), ids=str)
def test_in_memory_one_rerun_converges_and_no_releases_mix(serving, case):
    in_memory.survive(serving(4, gateway=True, per_replica=2), case)


@pytest.mark.parametrize("case", faults.rank_cases(), ids=str)
def test_in_the_lab_one_rerun_converges_and_no_releases_mix(pool, case):
    faults.survive(pool, case)

    with pool.clients() as users:
        wait_until(lambda: len(users.served) == 2)
    assert users.failures == []
