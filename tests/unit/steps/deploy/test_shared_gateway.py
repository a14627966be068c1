"""Rollouts behind a gateway that services share, on two hosts."""

import json

import pytest

from inferfleet.probe.files import digest_of
from tests.support.certificates import write_certificate
from tests.support.memory.fleet import Fleet
from tests.support.memory.host import Host

pytestmark = pytest.mark.long

DOORS = ("lb1", "lb2")
EVERY = {f"{service}:node{n}" for service in ("llm", "other") for n in (1, 2)}


def write(fleet, note="old", other="old", **settings):
    services = {
        "llm": fleet.service(note, served_name="chat", **settings),
        "other": other and fleet.service(other, served_name="other", port=8100),
    }
    fleet.write(**{name: service for name, service in services.items() if service})


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("site"), hosts=2)
    fleet.share_gateway(address="192.0.2.200")
    write(fleet)
    fleet.serve()
    return fleet


@pytest.fixture
def fleet(_site, folder):
    made = _site.copy_to(folder)
    made.start_clients()
    return made


def record(fleet, door, name="main"):
    return json.loads((fleet[door].root / "gateways" / name / "gateway.json").read_text())


def haproxy(fleet, door):
    return fleet[door].units["inferfleet-main.gateway.service"]


def reached(fleet, door):
    """The replicas that a request to that host can come to."""
    own = haproxy(fleet, door)
    names = (name for name, one in own.servers.items() if one.is_open and own.reaches(name))
    return {name.partition("/")[2].rpartition(":")[0] for name in names}


def go_down(host):
    host.is_on_network = False
    host.vanish()


def come_back(host):
    host.is_on_network = host.is_reachable = True
    host.reboot()


def assert_in_step(fleet):
    assert record(fleet, "lb1") == record(fleet, "lb2")
    assert [reached(fleet, door) for door in DOORS] == [EVERY] * 2
    assert not fleet.lost_requests


def test_a_drain_reaches_both_hosts_and_leaves_the_other_service_alone(fleet):
    seen = []
    fleet.at("benchmark", lambda: seen.extend(reached(fleet, door) for door in DOORS), on="node1")
    write(fleet, "new")

    fleet.serve()

    assert seen == [EVERY - {"llm:node1"}] * 2
    assert fleet.starts() == [["old", "old", "new"]] * 2
    assert_in_step(fleet)
    fleet.serve()
    assert "set_gateway" not in {step for _, step in fleet.requests}


@pytest.mark.parametrize("options", [("--limit=node1",), ("--data=service=llm",)])
def test_a_narrow_run_keeps_the_rest_of_the_routing(fleet, options):
    write(fleet, "new")

    fleet.serve(*options)

    assert fleet.running()[0] == "new"
    assert_in_step(fleet)


def test_a_failed_rollout_is_reverted_but_its_revoked_key_stays_revoked(fleet):
    fleet.clients.clear()
    fleet.env |= {"TEAM_KEY": "next-key", "LLM_KEY": "next-engine-key"}
    write(fleet, "new", garbles="always", only_on="node2")

    fleet.serve(status=1)

    assert fleet.running() == ["old"] * 2
    fleet.start_clients()
    fleet.report(status=3)
    assert_in_step(fleet)
    assert not any(haproxy(fleet, door).accepts("team-key") for door in DOORS)


def test_no_key_of_a_team_is_on_a_host_or_in_the_results(fleet):
    files = (path for path in fleet.folder.rglob("*") if path.is_file())

    assert [path for path in files if b"team-key" in path.read_bytes()] == []


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("when", ["before", "lock", "open_checkpoint", "streams", "benchmark"])
def test_a_host_that_is_down_blocks_nothing_and_comes_back_shut_out(fleet, door, when):
    seen, (other,) = [], {*DOORS} - {door}

    def return_in_the_midst():
        come_back(fleet[door])
        fleet[door].is_reachable = False
        seen.append(reached(fleet, door))

    if when == "before":
        go_down(fleet[door])
    else:
        fleet.at(when, lambda: go_down(fleet[door]))
    fleet.at("benchmark", return_in_the_midst, on="node2")
    fleet.env["LLM_KEY"] = "next-engine-key"
    write(fleet, "new")

    outcome = fleet.serve(status=1)

    assert f"goes on without {door}" in outcome.output
    assert (fleet.running(), seen, reached(fleet, other)) == (["new"] * 2, [set()], EVERY)
    fleet[door].is_reachable = True
    assert fleet.report(status=1)["gateways"][DOORS.index(door)]["state"] == "no replicas"
    fleet.serve("--data=service=other")
    fleet.serve()
    assert_in_step(fleet)


def test_a_run_that_changes_nothing_does_not_shut_a_host_out(fleet):
    go_down(fleet["lb2"])

    fleet.serve(status=1)

    come_back(fleet["lb2"])
    assert_in_step(fleet)


def test_a_host_that_still_serves_is_shut_out_only_on_request(fleet):
    fleet["lb2"].vanish()
    write(fleet, "new")

    assert "its gateway still takes requests" in fleet.serve(status=1).output
    assert (fleet.running(), reached(fleet, "lb2")) == (["old"] * 2, EVERY)

    fleet.groups["doors"] = {"hosts": [*DOORS], "overrides": {"lb2": {"out": "no login"}}}
    write(fleet, "new")
    fleet.serve()
    assert (fleet.running(), reached(fleet, "lb2")) == (["new"] * 2, set())


def test_without_any_of_its_hosts_nothing_is_changed(fleet):
    fleet.clients.clear()
    for door in DOORS:
        go_down(fleet[door])
    write(fleet, "new")

    assert "A rollout needs the gateway" in fleet.serve(status=1).output
    assert fleet.running() == ["old"] * 2


def test_open_ports_cannot_shut_a_host_out_so_their_rollout_stops(fleet):
    write(fleet, open_internal_ports=True)
    fleet.serve()
    go_down(fleet["lb2"])
    write(fleet, "new", open_internal_ports=True)

    assert "lb2 cannot be drained" in fleet.serve(status=1).output
    assert (fleet.running(), reached(fleet, "lb1")) == (["old"] * 2, EVERY)


def test_a_rollback_lends_a_stale_host_the_secrets_that_it_lacks(fleet):
    go_down(fleet["lb2"])
    write_certificate(fleet.folder, "door", "192.0.2.200")
    fleet.gateways["main"]["tls"] = {"certificate": "door.crt", "key": "door.key"}
    fleet.env["LLM_KEY"] = "next-engine-key"
    write(fleet, "new")
    fleet.serve(status=1)
    come_back(fleet["lb2"])
    del fleet.env["TEAM_KEY"]

    fleet.rollback()

    assert fleet.running() == ["old"] * 2
    assert_in_step(fleet)
    assert len(list(fleet["lb2"].root.glob("gateways/main/tls-*.pem"))) == 1


def test_maintenance_reaches_both_hosts(fleet):
    fleet.drain("node1")
    assert [reached(fleet, door) for door in DOORS] == [{"llm:node2", "other:node2"}] * 2

    fleet.undrain("--limit=node1")
    assert_in_step(fleet)


@pytest.mark.parametrize("how", ["remove", "leave the file", "leave the gateway"])
def test_a_service_goes_and_the_gateway_stays(fleet, how):
    fleet.clients.clear()
    if how == "remove":
        fleet.pyinfra("remove", "-y", "--data=service=other")
    elif how == "leave the file":
        write(fleet, other=None)
        fleet.serve()
    else:
        other = fleet.service("old", served_name="other", port=8100, gateway=None)
        fleet.write(llm=fleet.service("old", served_name="chat"), other=other)
        fleet.serve()

    assert [set(record(fleet, door)["members"]) for door in DOORS] == [
        {"llm:node1", "llm:node2"}
    ] * 2


def test_a_service_that_fails_to_leave_is_admitted_again(fleet):
    fleet.clients.clear()
    write(fleet, "new", gateway=None, garbles="always", only_on="node2")

    fleet.serve(status=1)

    assert_in_step(fleet)


def test_a_host_that_leaves_the_gateway_is_cleared_and_shut_out(fleet):
    fleet.groups["doors"], fleet.gateways["main"]["hosts"] = {"hosts": [*DOORS]}, ["lb1"]
    write(fleet)

    fleet.serve()

    assert (fleet["lb2"].units, list(fleet["lb2"].root.glob("gateways/*"))) == ({}, [])
    admitted = (fleet["node1"].root / "services/llm/gateway-addresses").read_text()
    assert (admitted, fleet.lost_requests) == ("192.0.2.101\n", [])


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"address": "198.51.100.1"}, "address: lb1 has no interface in this address's network"),
        ({"address": "192.0.2.1"}, "address: a machine answers at this address"),
        (
            {"keys": {"search": {"key": {"env": "UNSET"}}}},
            "search.key: the variable UNSET is not set",
        ),
    ],
)
def test_a_fault_is_found_before_any_change(fleet, change, refusal):
    fleet.gateways["main"] |= change
    write(fleet, "new")

    output = fleet.serve(status=1).output

    assert refusal in output
    assert "No host was changed" in output


def test_revoking_the_last_key_does_not_open_the_gateway(fleet):
    fleet.gateways["main"]["keys"] = {}
    fleet.write(llm=fleet.service("old", api_key=None))

    assert "it would be open to anyone" in fleet.serve(status=1).output


def test_a_record_of_format_1_is_read_and_replaced_in_place(serving):
    fleet = serving(2, gateway=True)
    assert record(fleet, "lb", "llm") == {
        "format": 1,
        "fleet": "test",
        "front": {"bind": "0.0.0.0", "port": 8080, "tls": None},
        "keys": [digest_of("first-key")],
        "members": record(fleet, "lb", "llm")["members"],
    }
    before = fleet.gateway
    fleet.gateways["llm"] = {
        "hosts": "lb",
        "port": 8080,
        "keys": {"all": {"key": {"env": "LLM_KEY"}}},
    }
    fleet.release("old", gateway="llm")

    fleet.serve()

    now = record(fleet, "lb", "llm")
    assert (now["format"], list(now["members"])) == (2, ["llm:node1", "llm:node2"])
    assert (fleet.gateway, fleet.starts(), fleet.lost_requests) == (before, [["old"]] * 2, [])

    fleet.gateways.clear()
    fleet.release("old")
    fleet.serve()
    assert (record(fleet, "lb", "llm")["format"], fleet.lost_requests) == (1, [])
    fleet.assert_whole("old")


def add_gateway(fleet):
    fleet.machines["lb3"] = Host(fleet, "lb3", "192.0.2.103")
    fleet.gateways["inner"] = {"hosts": "lb3", "keys": fleet.gateways["main"]["keys"]}


@pytest.mark.parametrize("how", ["move", "rename", "drop a host", "forget a host"])
def test_a_new_release_waits_until_the_old_gateway_is_gone(fleet, how):
    def change(note):
        names = list(fleet.gateways)
        other = fleet.service("old", served_name="other", port=8100, gateway=names[0])
        fleet.write(llm=fleet.service(note, served_name="chat", gateway=names[-1]), other=other)

    fleet.clients.clear()
    if how == "move":
        add_gateway(fleet)
    elif how == "rename":
        fleet.gateways["front"] = fleet.gateways.pop("main")
        change("old")
        assert 'gateway "main" has this address' in fleet.serve(status=1).output
        del fleet.gateways["front"]["address"]
    else:
        fleet.gateways["main"]["hosts"] = ["lb1"]
        fleet.groups |= {"spare": {"hosts": ["lb2"]}} if how == "drop a host" else {}

    change("new")
    assert "First run serve with only the gateway changed" in fleet.serve(status=1).output
    for note in ("old", "new"):
        change(note)
        fleet.serve()
    assert fleet.running() == ["new"] * 2


def test_a_move_with_limit_leaves_the_other_hosts_at_the_old_gateway(fleet):
    add_gateway(fleet)
    write(fleet, gateway="inner")

    fleet.serve("--limit=node1")

    assert reached(fleet, "lb1") == EVERY - {"llm:node1"}


@pytest.mark.parametrize("options", [(), ("--limit=lb1",)])
def test_a_restart_through_a_stale_host_brings_no_revoked_key_back(fleet, options):
    fleet.clients.clear()
    go_down(fleet["lb2"])
    fleet.env["TEAM_KEY"] = "next-key"
    output = fleet.serve(*options, status=None).output
    assert ("cannot shut it out of llm on node1" in output) == bool(options)
    come_back(fleet["lb2"])
    go_down(fleet["lb1"])
    assert ("have missed a change" in fleet.restart(status=1).output) == (not options)
    come_back(fleet["lb1"])

    fleet.restart()

    assert not any(haproxy(fleet, door).accepts("team-key") for door in DOORS)


def test_a_damaged_record_is_mended_by_the_other_host_or_by_a_whole_serve(fleet):
    def damage(door):
        (fleet[door].root / "gateways/main/gateway.json").write_text("{")

    damage("lb2")
    fleet.restart()
    assert_in_step(fleet)

    for door in DOORS:
        damage(door)
    for refused in (fleet.restart(status=1), fleet.serve("--data=service=llm", status=1)):
        assert "its record on the hosts is damaged" in refused.output
    fleet.serve()
    assert_in_step(fleet)


def test_a_service_whose_hosts_are_all_drained_keeps_its_ids(fleet):
    fleet.drain("node1", "--limit=node2", "--data=service=llm")
    assert "-m str -- chat" in haproxy(fleet, "lb1").config

    fleet.undrain("--limit=node1", "--limit=node2", "--data=service=llm")
    assert_in_step(fleet)
