from tests.lab.conftest import fleet_of, hosts
from tests.local.conftest import local

__all__ = ["fleet_of", "hosts", "local"]
