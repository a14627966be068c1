"""Services behind one gateway on two hosts: real HAProxy, keepalived, nftables and journald."""

import json

import pytest

from tests.lab import observe
from tests.support import lab
from tests.support.lab import wait_until
from tests.support.pool import GATEWAY_PORT
from tests.support.prometheus import prometheus
from tests.support.site import ADDRESS, Site

pytestmark = pytest.mark.lab


@pytest.fixture
def site(all_hosts, tmp_path):
    made = Site(tmp_path, all_hosts[:2], all_hosts[3:])
    yield made
    made.pyinfra("remove", "-y", "--data=now=true")
    assert [observe.traces(door) for door in made.doors] == ["", ""]
    assert made.holders() == []


def test_no_request_fails_through_a_rollout_a_new_key_and_a_new_service(site):
    site.top["monitoring"] = {"scrapers": lab.GATEWAY}
    site.release("small", "old", 8000)
    site.release("large", "old", 8100)
    served = site.serve()
    (holder,) = wait_until(site.holders)
    assert "Paris" in site.shell(served.curl_line)

    with site.clients("large", "interns-key") as steady:
        with site.clients("small", "search-key") as early:
            site.env["NEXT"] = "next-key"
            site.keys["search"]["key"] = [{"env": "SEARCH"}, {"env": "NEXT"}]
            site.release("small", "new", 8000)
            site.release("third", "old", 8200)
            site.serve()
        with site.clients("small", "next-key") as late, site.clients("third", "next-key") as third:
            site.keys["search"]["key"] = {"env": "NEXT"}
            site.save()
            site.serve()

    everyone = (steady, early, late, third)
    assert [clients.failures for clients in everyone] == [[]] * 4
    assert [len(clients.served) for clients in everyone] == [2] * 4
    assert site.holders() == [holder]
    for host in site.hosts:
        starts = (observe.starts(host, service=name) for name in ("small", "large", "third"))
        assert list(map(len, starts)) == [2, 1, 1]
    for door in site.doors:
        assert site.ask("small", "search-key", at=door.address) == "HTTP 401"
        assert "-key" not in door.run(
            "journalctl -u '*.gateway*'; cat /opt/*/gateways/*/*.{cfg,json}"
        )

    usage = site.inferfleet("usage", "--json", "--since", "10m").json["usage"]
    assert {(row["team"], row["model"]): (row["requests"], row["errors"]) for row in usage} == {
        ("interns", "large"): (steady.served.total(), 0),
        ("search", "small"): (1 + early.served.total() + late.served.total(), 0),
        ("search", "third"): (third.served.total(), 0),
        (None, None): (2, 2),
    }

    before = [observe.files(door) for door in site.doors]
    site.serve()
    assert [observe.files(door) for door in site.doors] == before
    assert site.inferfleet("status").row(holder.address)[1:] == [
        "main",
        "gateway",
        "serving",
        "6/6",
    ]

    folder = site.folder / "monitoring"
    site.inferfleet("monitoring", "--out", folder, "--interval", "1")
    panels = json.loads((folder / "dashboard.json").read_text())["panels"]
    queries = [p["targets"][0]["expr"].replace("$service", ".*") for p in panels[-3:]]
    with prometheus(folder) as query, site.clients("small", "next-key"):
        wait_until(lambda: all(map(query, queries)) and len(query(queries[-1])) == 6)
        assert {(labels["service"], up) for labels, up in query(queries[-1])} == {
            (name, 2) for name in site.services
        }
    assert "403" in site.hosts[0].run(f"curl -si {holder.address}:19490/metrics")


def test_the_address_moves_and_a_host_that_missed_a_rollout_is_shut_out(site):
    site.release("small", "old", 8000)
    site.serve()
    (lost,) = wait_until(site.holders)
    (other,) = (door for door in site.doors if door != lost)
    names = {host.name for host in site.hosts}

    with lost.cut_off():
        wait_until(lambda: site.ask("small", "search-key", timeout=0.5) in names)
        del site.keys["interns"]
        site.release("small", "new", 8000)
        with site.clients("small", "search-key") as clients:
            # The status is 1 for any host that does not answer.
            assert f"goes on without {lost.address}" in site.serve(status=1).output
        assert clients.failures == []
        assert [len(observe.starts(host, service="small")) for host in site.hosts] == [2, 2]

    wait_until(lambda: site.holders() == [other])
    assert site.ask("small", "interns-key") == "HTTP 401"
    # A restart forgets that the replicas were down.
    lost.run("systemctl restart inferfleet-main.gateway")
    wait_until(lambda: site.ask("small", "interns-key", at=lost.address) == "HTTP 503")
    assert observe.reachable(lost, site.hosts[0], [8000]) == []
    assert "it has other teams" in site.inferfleet("status", status=1).stdout

    site.serve()
    wait_until(lambda: site.ask("small", "search-key", at=lost.address) in names)
    assert site.ask("small", "interns-key", at=lost.address) == "HTTP 401"
    assert site.holders() == [other]

    other.run("systemctl stop inferfleet-main.gateway")
    wait_until(lambda: site.holders() == [lost])


def test_a_services_own_gateway_gives_its_port_to_a_shared_one(site):
    door = site.doors[0]
    site.release("small", "old", 8000)
    own = {"gateway": {"host": door.address, "port": GATEWAY_PORT}}
    site.write_services(small=site.services["small"] | own)
    site.serve()

    site.gateway |= {"hosts": [door.address], "address": site.hosts[0].address}
    site.keys["search"] = {"key": {"env": "ENGINE"}}
    site.save()
    assert "a machine answers at this address" in site.serve(status=1).output
    site.gateway["address"] = ADDRESS
    site.save()
    with site.clients("small", "engine-key", at=door.address) as clients:
        site.serve()

    assert clients.failures == []
    assert not door.path("/opt/inferfleet/gateways/small").exists()
    assert len(observe.starts(site.hosts[0], service="small")) == 1
    wait_until(lambda: site.ask("small", "interns-key", timeout=0.5).startswith(lab.NAME))
