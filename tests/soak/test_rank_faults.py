"""Every case of tests/support/memory/faults.py."""

import pytest

from tests.support.memory import faults
from tests.unit.steps.deploy.conftest import _served, folder, serving

__all__ = ["_served", "folder", "serving"]


@pytest.mark.parametrize("case", faults.cases(), ids=str)
def test_one_rerun_converges_and_no_releases_mix(serving, case):
    faults.survive(serving(4, gateway=True, per_replica=2), case)
