import shutil

import pytest
import yaml

from tests.support import accelerated, bare, lab, repositories, web
from tests.support.controller import PROJECT, Controller, unavailable
from tests.support.pool import Pool


@pytest.fixture(scope="session")
def all_hosts():
    if obstacle := lab.obstacle():
        unavailable(obstacle)
    with lab.running() as started:
        yield started


@pytest.fixture(scope="session")
def hosts(all_hosts):
    return all_hosts[:3]


@pytest.fixture
def pool(all_hosts, tmp_path):
    """Four hosts behind a gateway on a fifth."""
    made = Pool(tmp_path, all_hosts)
    yield made
    made.clear_away()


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


@pytest.fixture
def spend(hosts, tmp_path):
    """Makes a controller for hosts that a test changes past repair, and renews them afterwards."""
    spent = set()

    def make(chosen, folder=tmp_path):
        spent.update(chosen)
        ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
        return Controller(folder, [host.address for host in chosen], ssh)

    yield make
    for host in spent:
        host.renew()


@pytest.fixture(scope="session")
def mirror(hosts, tmp_path_factory):
    if missing := [tool for tool in repositories.TOOLS if not shutil.which(tool)]:
        unavailable(f"the package repositories need {', '.join(missing)}; see .ci/run")
    built = repositories.Repositories(tmp_path_factory.mktemp("mirror"))
    with web.serving_folder(built.folder, lab.GATEWAY) as server:
        built.url = server.url
        yield built
    built.close()


@pytest.fixture
def machine(hosts, spend, mirror):
    """Makes a host with cards and no driver. Returns it, and a controller that knows the mirror.

    With `count`, the controller has so many of them.
    """

    def make(kind, system, count=1, **facts):
        controller = spend(hosts[:count])
        (url,) = {bare.dress(host, mirror, kind, system, **facts) for host in hosts[:count]}
        repository = {"url": url}
        # NVIDIA keeps its key in the repository, and Intel elsewhere.
        repository |= {"key": str(mirror.key)} if kind == "gaudi" else {}
        controller.group["accelerator"] = {"kind": kind, "repository": repository}
        return hosts[0], controller

    return make


@pytest.fixture
def recipe(fleet_of):
    """Dresses hosts for a fleet file in inventories/. Returns a controller and one service."""
    dressed = []

    def make(name, chosen, service=None, user="ops", **dress):
        fleet = yaml.safe_load((PROJECT / "inventories" / f"{name}.yaml").read_text())
        settings = fleet["services"][service or next(iter(fleet["services"]))]
        accelerator = fleet["groups"][settings["group"]]["accelerator"]
        for host in chosen:
            dressed.append(host)
            accelerated.dress(host, accelerator["kind"], **dress)
        controller = fleet_of(chosen, user)
        controller.group["accelerator"] = accelerator
        # One round of requests shows as much as four.
        workload = settings["workload"] | {"requests": settings["workload"]["concurrency"]}
        return controller, settings | {"group": "pool", "workload": workload}

    yield make
    for host in dressed:
        accelerated.undress(host)
