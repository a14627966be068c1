"""Gateways and batches of fleets that share hosts."""

import json

import pytest

from tests.lab import observe
from tests.lab.test_batch import SMALL
from tests.lab.test_batch import write as write_batch
from tests.local.test_fleets import write

pytestmark = pytest.mark.lab


def add(controller, line):
    with (controller.folder / controller.env["FLEET"]).open("a") as file:
        print(line, file=file)


def test_a_gateway_is_adopted_and_kept_from_other_fleets(hosts, spend):
    replica, door, other = hosts
    controller, gateway = spend(hosts), {"host": door.address, "port": 8080}

    def result():
        record = json.loads(door.path("/opt/inferfleet/gateways/llm/gateway.json").read_text())
        return record["fleet"], [*record["members"]], door.run("pgrep haproxy")

    controller.group["hosts"] = [replica.address]
    write(controller, "job1.yaml", gateway=gateway)
    controller.serve()
    _, *before = result()
    write(controller, "job2.yaml", "name: prod", gateway=gateway)
    # The gateway's host is left out, and a run that changes nothing still tells it.
    controller.serve("--limit", replica.address)
    assert (result(), len(observe.starts(replica))) == (("prod", *before), 1)

    controller.group["hosts"] = [other.address]
    write(controller, "job2.yaml", "name: dev", gateway=gateway)
    for run in (["serve", "-y"], ["serve", "-y", "--limit", other.address], ["remove", "-y"]):
        assert 'belongs to fleet "prod"' in controller.inferfleet(*run, status=1).stderr
    assert "llm (of prod)" in controller.inferfleet("status", status=1).stdout
    assert result() == ("prod", *before)


def test_a_batch_pauses_no_service_of_another_fleet(hosts, recipe):
    controller, service = recipe("ernie-batch-gaudi", hosts[:1])
    controller.write_services(chat=service | {"workload": SMALL, "replicas": 2, "port": 8100})
    add(controller, "name: prod")
    controller.serve()

    controller.env["FLEET"] = "offline.yaml"
    write_batch(controller, service, ["a"], stop_service=True)
    refused = controller.pyinfra("batch", "-y", status=1).stderr
    assert '"chat" is running on, which belongs to fleet "prod"' in refused

    add(controller, "name: prod")
    assert "chat is back" in controller.pyinfra("batch", "-y").output
    controller.pyinfra("remove", "-y")
