import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest

from tests.support.memory.fleet import Fleet


@contextmanager
def _folder_in_memory():
    """On ext4, each file that replaces another would wait for the disk."""
    with TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def folder():
    with _folder_in_memory() as made:
        yield made


@pytest.fixture
def fleet(folder):
    """One host, with nothing on it."""
    return Fleet(folder)


@pytest.fixture(scope="session")
def _served():
    @cache
    def serve(hosts, gateway, per_replica):
        fleet = Fleet(Path(mkdtemp(dir=parent)), hosts, gateway)
        fleet.span("old", per_replica) if per_replica > 1 else fleet.release("old")
        fleet.serve()
        return fleet

    with _folder_in_memory() as parent:
        yield serve


@pytest.fixture
def serving(_served, folder):
    """Makes a fleet whose hosts serve the release "old". A gateway has clients that never pause."""

    def make(hosts=1, gateway=False, per_replica=1):
        fleet = _served(hosts, gateway, per_replica).copy_to(folder)
        if gateway:
            fleet.start_clients()
        return fleet

    return make
