import pytest

from tests.lab.conftest import all_hosts
from tests.support.pool import Pool

__all__ = ["all_hosts"]


@pytest.fixture(scope="session")
def fleet(all_hosts, tmp_path_factory):
    """One pool for all cases, each of which begins where the one before has ended."""
    return Pool(tmp_path_factory.mktemp("soak"), all_hosts)


@pytest.fixture
def pool(fleet):
    if None in fleet.running() or len({*fleet.running()}) > 1 or not all(fleet.proved()):
        fleet.release("first")
        fleet.serve()
    return fleet
