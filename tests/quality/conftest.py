from tests.lab.conftest import all_hosts

__all__ = ["all_hosts"]
