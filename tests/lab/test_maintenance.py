"""Hosts that leave the gateway and come back, under real traffic."""

import shutil

import pytest
import yaml

from tests.support.controller import Controller
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab


def test_a_host_is_drained_rebooted_passed_over_and_undrained_without_a_failed_request(pool):
    host, rollout = pool.hosts[1], {"max_slowdown": None}

    def release(note):
        pool.release(note, rollout=rollout)
        with (pool.folder / "fleet.yaml").open("a") as file:
            file.write("name: chat\n")

    release("old")
    pool.serve()
    (elsewhere := pool.folder / "elsewhere").mkdir()
    other = Controller(elsewhere, [])
    other.env["LLM_KEY"] = pool.env["LLM_KEY"]

    with pool.clients(tokens=30) as clients:
        pool.inferfleet("drain", "-y", "--limit", host.address, "--reason", "it's a $FAN = 100%")
        host.reboot()
        release("new")
        shutil.copy(pool.folder / "fleet.yaml", elsewhere)
        assert "as it is drained: it's a $FAN = 100%" in other.serve().output
        assert pool.running() == ["new", None, "new", "new"]
        assert pool.inferfleet("status").row(host.address)[3] == "drained"
        clients.served.clear()
        pool.inferfleet("undrain", "-y", "--limit", host.address)
        wait_until(lambda: clients.served[host.name])

    assert clients.failures == []
    pool.assert_whole("new")
    assert pool.starts() == [["old", "new"]] * 4
    history = pool.inferfleet("history", "--json", "--limit", host.address).json
    assert [one["event"] for one in history[2:]] == ["drained", "started", "passed", "undrained"]
    pool.inferfleet("remove", "-y")


def test_tune_stop_and_the_removal_of_a_retired_host_cost_no_request(pool):
    tuned, stopped, retired = (host.address for host in pool.hosts[1:])
    pool.release("only")
    pool.serve()
    fleet = yaml.safe_load((path := pool.folder / "fleet.yaml").read_text())
    fleet["services"]["llm"]["tune"] = {"args": {"first-token": [0.01]}, "take_hosts": True}
    fleet["groups"]["pool"]["hosts"].remove(retired)
    path.write_text(yaml.safe_dump(fleet, sort_keys=False))

    with pool.clients(tokens=30) as clients:
        pool.inferfleet("remove", "-y", "--limit", retired)
        pool.inferfleet("tune", "-y", "--limit", tuned)
        pool.inferfleet("stop", "-y", "--limit", stopped)

    assert clients.failures == []
    assert pool.running() == ["only", "only", None, None]
    assert pool.admitted() == [True, True, False, False]
    assert not pool.hosts[3].path("/opt/inferfleet").exists()
