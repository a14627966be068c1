"""Replicas of two real hosts, with the scripted engine. tests/ranks has real engines."""

import json
import os

import pytest

from tests.lab import observe
from tests.support import accelerated, hangs, lab
from tests.support.lab import wait_until
from tests.support.pool import RANK_COMMAND, Pool

pytestmark = pytest.mark.lab

MASTER_PORT, WATCHDOG_PORT = 29501, 19480
LOST = "lost a rank"


@pytest.fixture
def pairs(all_hosts, tmp_path):
    made = Pool(tmp_path, all_hosts, per_replica=2)
    made.group["network"] = f"{lab.NETWORK}.0/24"
    yield made
    made.clear_away()


def test_two_replicas_take_a_good_and_a_bad_release_and_then_heal_as_units(pairs):
    head, worker, *others = pairs.hosts
    pairs.release("old", watchdog=2)
    assert "cannot reach port" not in pairs.serve().output

    assert observe.starts(worker)[0]["env"]["GLOO_SOCKET_IFNAME"] == "eth0"
    assert observe.reachable(worker, head, [MASTER_PORT, pairs.port]) == [MASTER_PORT]
    assert observe.reachable(others[1], head, [MASTER_PORT, pairs.port]) == []
    ask = f"curl -so /dev/null -w '%{{http_code}}' {head.address}:{WATCHDOG_PORT}/rank/llm"
    assert [host.run(ask) for host in (worker, others[1])] == ["200", "403"]

    with pairs.clients() as users:
        pairs.release("good", watchdog=2)
        pairs.serve()
        pairs.release("bad", watchdog=2, exit_at_start=3, only_on=others[1].name)
        failed = pairs.serve(status=1).stderr
    assert users.failures == []
    assert users.served.keys() == {head.name, others[0].name}
    assert f"{others[1].address}: llm: rank 1 exited (exit status 3)." in failed
    assert "no card has enough free memory" in failed
    pairs.assert_whole("good")

    deeds, starts = {head: 0, worker: 0}, pairs.starts()

    def assert_heals(at_head, at_worker):
        for host, cause in ((head, at_head), (worker, at_worker)):
            deeds[host] = hangs.await_healing(host, deeds[host], cause)
        with pairs.clients(count=2) as users:
            wait_until(lambda: users.served[head.name])
        assert users.failures == []

    worker.run("pkill -KILL -f '[e]ngine.py'")
    wait_until(lambda: hangs.deeds(head.path("/opt/inferfleet")))
    with pairs.clients(count=2) as meanwhile:
        assert_heals(LOST, "exited")
    assert meanwhile.failures == []

    head.run("pkill -KILL -f '[e]ngine.py'")
    assert_heals("exited", LOST)

    assert pairs.starts()[2:] == starts[2:]
    assert [hangs.deeds(host.path("/opt/inferfleet")) for host in others] == [[], []]
    pairs.release("good", watchdog=2)
    assert "start and verify" not in pairs.serve().output


def test_weights_and_the_network_are_checked_and_energy_counts_both_hosts(hosts, fleet_of):
    head, worker = hosts[:2]
    controller = fleet_of([head, worker])
    controller.group["accelerator"] = "nvidia"
    workload = {"input_tokens": 8, "output_tokens": 8, "concurrency": 1, "requests": 4}
    settings = {"command": RANK_COMMAND, "hosts_per_replica": 2, "model": "/srv/ranks"}
    controller.write(**settings, workload=workload, args={"per-token": 0.001})

    def problems():
        return [row["problem"] for row in controller.inferfleet("check", "--json", status=1).json]

    try:
        for host, content in ((head, b"weights"), (worker, b"weighty")):
            accelerated.dress(host, "nvidia", cards=2)
            host.path("/srv/ranks").mkdir()
            host.path("/srv/ranks/weights.bin").write_bytes(content)
            os.utime(host.path("/srv/ranks/weights.bin"), (1e9, 1e9))
        assert any("weights.bin in /srv/ranks is not as on its head" in one for one in problems())

        worker.path("/srv/ranks/weights.bin").write_bytes(b"weights")
        rule = f"ip saddr {head.address} tcp flags syn tcp dport != 22 reject"
        worker.run("nft add table inet site")
        worker.run(f"nft 'add chain inet site c {{ type filter hook input priority 0; {rule}; }}'")
        assert f"it cannot connect to {worker.address}, at {worker.address}." in problems()
        worker.run("nft delete table inet site")

        controller.serve()
        controller.write(
            **settings,
            workload=workload | {"requests": 300},
            args={"per-token": 0.001},
            bench={"repeats": 1},
        )
        assert "on 2 hosts" in controller.inferfleet("bench", "-y").stdout
    finally:
        for host in (head, worker):
            accelerated.undress(host)
            host.run("rm -r /srv/ranks; nft delete table inet site", check=False)

    folder = controller.runs()[-1] / head.address / "llm"
    row = json.loads((folder / "replica-0/telemetry.jsonl").read_text().splitlines()[1])
    watts = [
        card["power_w"]
        for own in (row["cards"], row["workers"][worker.address])
        for card in own.values()
    ]
    assert len(watts) == 4
    assert controller.summary(head.address)["telemetry"]["mean_power_w"] == pytest.approx(
        sum(watts)
    )
