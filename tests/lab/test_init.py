"""init against real hosts, and the lab folder under plain pyinfra."""

import pytest
import yaml

from tests.support import accelerated, lab
from tests.support.controller import BIN

pytestmark = pytest.mark.lab


@pytest.fixture
def init(tmp_path):
    def run(controller, hosts, *options, status=0):
        controller.env["HOME"] = str(tmp_path)
        login = ["--user", "ops", "--key", lab.KEY]
        arguments = ["init", "lab", "--hosts", ",".join(hosts), *login, *options]
        return controller.inferfleet(*arguments, status=status)

    return run


def test_hosts_with_a_driver_without_one_and_without_cards_are_told_apart(
    hosts, machine, init, tmp_path, request
):
    bare, controller = machine("nvidia", "ubuntu")
    accelerated.dress(hosts[1], "gaudi")
    request.addfinalizer(lambda: accelerated.undress(hosts[1]))

    made = init(controller, [host.address for host in hosts], "--recipe", "ernie-21b-gaudi")

    assert f"{bare.address}: 2 x h100, no driver" in made.stdout
    assert f"{hosts[1].address}: 8 x gaudi2, driver 1.22.0" in made.stdout
    groups = yaml.safe_load((tmp_path / "lab/inventories/fleet.yaml").read_text())["groups"]
    assert [(group["hosts"], group["accelerator"]) for group in groups.values()] == [
        ([hosts[1].address], {"kind": "gaudi", "model": "gaudi2", "count": 8}),
        ([bare.address], {"kind": "nvidia", "model": "h100", "count": 2}),
        ([hosts[2].address], {"kind": "cpu"}),
    ]
    assert not any(host.path("/opt/inferfleet").exists() for host in hosts)
    del controller.env["FLEET"]
    controller.folder = tmp_path / "lab"
    argv = [BIN / "pyinfra", "inventory.py", "deploys/serve.py", "--dry", "--limit", "pool"]
    assert "will start and verify" in controller.finish(controller.start(argv)).output


def test_a_host_that_does_not_answer_is_named_and_nothing_is_written(hosts, spend, init, tmp_path):
    with hosts[1].without_sshd():
        refused = init(spend([]), [host.address for host in hosts[:2]], status=1)

    assert refused.output.startswith(hosts[1].address)
    assert "Nothing was written" in refused.output
    assert not (tmp_path / "lab").exists()
