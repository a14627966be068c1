"""Debian's Prometheus scrapes a fleet behind a gateway, from the files that we write."""

import json
import math
import subprocess

import pytest

from tests.lab import observe
from tests.support import accelerated, lab
from tests.support.lab import wait_until
from tests.support.pool import GATEWAY_PORT, can_connect
from tests.support.prometheus import prometheus

pytestmark = pytest.mark.lab


@pytest.fixture
def controller(hosts, fleet_of):
    for host in hosts[:2]:
        accelerated.dress(host, "nvidia", cards=2)
    made = fleet_of(hosts[:2])
    made.group["accelerator"], made.env["KEY"] = "nvidia", "open-sesame"
    gateway = {"host": hosts[2].address, "port": GATEWAY_PORT}
    args = {"metrics": True}
    made.write(gateway=gateway, api_key={"env": "KEY"}, replicas="fill", args=args, watchdog=2)
    with (made.folder / "fleet.yaml").open("a") as file:
        file.write(f"monitoring: {{scrapers: {lab.GATEWAY}}}\n")
    yield made
    made.pyinfra("remove", "-y", "--data=now=true")
    for host in hosts[:2]:
        accelerated.undress(host)


def test_every_panel_has_data_and_a_hang_fires_its_alert(controller, hosts):
    host, folder = hosts[0], controller.folder / "monitoring"
    controller.serve()
    written = controller.inferfleet("monitoring", "--out", folder, "--interval", "1")
    panels = json.loads((folder / "dashboard.json").read_text())["panels"]
    queries = [one["expr"].replace("$service", ".*") for p in panels for one in p["targets"]]
    url = f"http://{host.address}:19480/metrics"

    page = subprocess.check_output(["curl", "-sf", "--noproxy", "*", url])
    subprocess.run(["promtool", "check", "metrics"], input=page, check=True)
    assert written.stderr == ""
    assert not can_connect(host.address, controller.port)
    for route in ("", "/llm/0"):
        assert (
            hosts[1].run(f"curl -s {url}{route}")
            == f"Add {hosts[1].address} to monitoring.scrapers."
        )

    with prometheus(folder) as query:

        def have_data():
            return all(any(math.isfinite(value) for _, value in query(one)) for one in queries)

        # Two hosts, and two engines on each, whose metrics need the key.
        wait_until(lambda: [value for _, value in query("up")] == [1] * 6)
        wait_until(have_data)
        assert len(queries) == 15
        assert query("ALERTS") == []

        host.run(f"kill -USR1 {observe.starts(host, replica=1)[0]['pid']}")

        ((labels, _),) = wait_until(lambda: query('ALERTS{alertstate="firing"}'))
        wanted = {"alertname": "InferfleetReplicaHung", "host": host.address, "replica": "1"}
        assert wanted.items() <= labels.items()

        controller.inferfleet("drain", "-y", "--limit", hosts[1].address, "--reason", "a fan")
        wait_until(lambda: len(query(f'up{{host="{hosts[1].address}"}} == 1')) == 1)
        assert query(f'inferfleet_drained{{host="{hosts[1].address}"}} == 1')
        assert not query(f'inferfleet_replica_expected{{host="{hosts[1].address}"}} == 1')
