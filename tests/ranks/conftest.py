from tests.lab.conftest import all_hosts, hosts, spend

__all__ = ["all_hosts", "hosts", "spend"]
