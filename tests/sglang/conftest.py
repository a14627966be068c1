from tests.lab.conftest import all_hosts, fleet_of, hosts
from tests.local.conftest import local

__all__ = ["all_hosts", "fleet_of", "hosts", "local"]
