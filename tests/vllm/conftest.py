from tests.local.conftest import local

__all__ = ["local"]
