import subprocess
import sys

import pytest

from tests.support import lab
from tests.support.controller import Controller, unavailable


@pytest.fixture(scope="session")
def hosts():
    if obstacle := lab.obstacle():
        unavailable(obstacle)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    argv = [sys.executable, "-P", lab.__file__]
    with subprocess.Popen(argv, start_new_session=True, **pipes) as keeper:
        assert keeper.stdout.readline() == b"up\n", "the lab did not start: see its error output"
        yield lab.hosts()


@pytest.fixture
def fleet_of(hosts, tmp_path):
    """Makes a controller for some of the hosts, and has it remove what it installed."""
    made = []

    def make(chosen, user="ops"):
        ssh = {"user": user, "key": str(lab.KEY), "known_hosts": "known_hosts"}
        made.append(
            (Controller(tmp_path, [host.address for host in chosen], dict(ssh)), ssh, chosen)
        )
        return made[-1][0]

    yield make
    for controller, ssh, chosen in made:
        controller.group = {"hosts": [host.address for host in chosen], "ssh": ssh}
        (tmp_path / "known_hosts").unlink(missing_ok=True)
        controller.write()
        controller.pyinfra("remove", "-y")
