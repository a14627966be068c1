"""Hosts with other cards, groups and overrides than their neighbours."""

import json

import pytest

from tests.support.memory.cards import Card
from tests.support.memory.fleet import Fleet

pytestmark = pytest.mark.long


@pytest.fixture
def unequal(folder):
    """Four cards and two."""
    fleet = Fleet(folder, hosts=2)
    fleet.give_cards(4, 2)
    return fleet


def placed(fleet, service="llm"):
    return [host.placed(service) for host in fleet.hosts]


def test_fill_goes_by_each_hosts_sound_cards_through_update_revert_and_rollback(unequal):
    fleet, expected = unequal, [["0", "1", "3"], ["0", "1"]]
    fleet["node1"].cards[2].has_failed = True
    fleet.release("old", replicas="fill")
    assert "card 2 has run out of spare memory rows" in fleet.serve().output
    assert placed(fleet) == expected
    fleet.serve()
    assert not fleet.events

    fleet.release("new", replicas="fill")
    fleet.serve()
    fleet.release("bad", replicas="fill", garbles="always", only_on="node2")
    fleet.serve(status=1)
    fleet.assert_whole("new")
    fleet.rollback()

    fleet.assert_whole("old")
    assert placed(fleet) == expected


def test_a_card_that_fails_in_use_fails_status_and_serve_moves_off_it(unequal):
    fleet = unequal
    fleet.release("only", tensor_parallel=2, hosts=["node1"])
    fleet.serve()
    fleet["node1"].cards[3].has_failed = True
    assert [card["state"] for card in fleet.report()["cards"][:4]] == [*["healthy"] * 3, "failed"]

    fleet["node1"].cards[3].has_failed, fleet["node1"].cards[1].has_failed = False, True
    shown = fleet.pyinfra("status", "-y", status=1).output
    assert "llm is on failed card 1" in shown
    assert "cards: 3 healthy, 1 failed" in shown
    assert "is on card 1, which is failed or skipped" in fleet.restart(status=1).output
    fleet.serve()

    assert placed(fleet) == [["0,2"], []]


def test_a_replica_that_spans_the_host_is_not_reshaped_by_a_failure(unequal):
    unequal["node2"].cards[1].has_failed = True
    unequal.release("only")

    refusal = unequal.serve(status=1).output
    assert "Card 1 has run out of spare memory rows" in refusal
    assert "No host was changed" in refusal

    unequal.override("node2", skip_cards=[1])
    unequal.release("only")
    assert "spare memory rows" not in unequal.serve().output
    assert placed(unequal) == [["0,1,2,3"], ["0"]]
    assert unequal.report()["cards"][-1]["state"] == "skipped"


@pytest.mark.parametrize(("replicas", "cards"), [(1, ["1,2"]), ("fill", ["1", "2"])])
@pytest.mark.parametrize("count", [None, 2])
def test_a_display_card_is_left_alone(fleet, replicas, cards, count):
    fleet.give_cards(2)
    fleet.groups["pool"]["accelerator"] = {"kind": "nvidia", "count": count}
    fleet["node1"].cards.insert(0, Card("NVIDIA T400", 2048))
    fleet.release("only", replicas=replicas)

    fleet.serve()

    assert placed(fleet) == [cards]


def test_mig_instances_count_as_cards(fleet):
    fleet.give_cards(3)
    fleet["node1"].cards[0].instances = ("3g.40gb", "1g.10gb+me")
    fleet["node1"].cards[1].instances = ("7g.80gb",)
    fleet.write(
        llm=fleet.service("only", replicas="fill"),
        tiny=fleet.service("tiny", port=9000, cards="0:1"),
    )

    fleet.serve()

    assert placed(fleet) == [["MIG-0-0", "1", "2"]]
    assert placed(fleet, "tiny") == [["MIG-0-1"]]
    assert [card["card"] for card in fleet.report()["cards"]] == ["2", "0:0", "0:1", "1:0"]


@pytest.mark.parametrize("playbook", ["restart", "rollback"])
def test_no_engine_is_stopped_for_a_release_on_an_instance_of_a_skipped_gpu(fleet, playbook):
    fleet.give_cards(2)
    fleet["node1"].cards[0].instances = ("7g.80gb",)
    for note in ("old", "new"):
        fleet.release(note, replicas="fill")
        fleet.serve()
    fleet.override("node1", skip_cards=[0])
    fleet.release("new", replicas="fill")

    assert "card 0:0, which is failed or skipped" in getattr(fleet, playbook)(status=1).output
    assert not fleet.events


def test_scrape_targets_follow_each_hosts_replicas_and_leave_out_a_drained_host(folder):
    fleet, path = Fleet(folder, hosts=3), folder / "targets.json"
    fleet.give_cards(3, 2, 1)
    fleet.release("only", replicas="fill")
    fleet.serve()
    fleet.drain("node2")

    fleet.pyinfra("status", "-y", f"--data=targets={path}")

    labels = [target["labels"] for target in json.loads(path.read_text())]
    found = [(one["host"], one["replica"]) for one in labels]
    assert found == [("node1", "0"), ("node1", "1"), ("node1", "2"), ("node3", "0")]


def test_fill_gives_way_to_small_services_and_a_failure_gives_the_card_back(unequal):
    fleet = unequal
    filling = fleet.service("big", replicas="fill")
    fleet.write(llm=filling)
    fleet.serve()

    broken = fleet.sharing("broken", 0.25, 9100, answer="Lyon")
    fleet.write(one=fleet.sharing("one", 0.5, 9000), llm=filling, two=broken)
    fleet.serve(status=1)
    assert placed(fleet) == [["0", "1", "2", "3"], ["0", "1"]]
    assert placed(fleet, "one") == [[], []]

    fleet.write(
        one=fleet.sharing("one", 0.5, 9000), llm=filling, two=fleet.sharing("two", 0.25, 9100)
    )
    fleet.serve()
    assert placed(fleet) == [["1", "2", "3"], ["1"]]
    assert placed(fleet, "one") == placed(fleet, "two") == [["0"], ["0"]]

    fleet.write(
        one=fleet.sharing("one", 0.5, 9000), llm=filling, two=fleet.sharing("new", 0.25, 9100)
    )
    fleet.serve()
    assert fleet.events == [f"node{n} {e}" for n in (1, 2) for e in ("stops two", "starts new")]
    fleet.rollback()
    assert fleet.running("two") == ["two", "two"]


def test_another_fleets_share_of_a_card_counts(fleet):
    fleet.give_cards(1)
    fleet.write(theirs=fleet.sharing("theirs", 0.6, 9000))
    fleet.serve()
    fleet.name = "other"

    fleet.write(ours=fleet.sharing("ours", 0.5, 9100))
    assert 'Service "theirs" runs on 0.6 of 0' in fleet.serve(status=1).output
    fleet.write(ours=fleet.sharing("ours", 0.3, 9100))
    fleet.serve()

    assert fleet.running("theirs") + fleet.running("ours") == ["theirs", "ours"]


def test_a_hosts_own_variables_and_secrets_reach_it_alone(serving):
    fleet = serving(2)
    fleet.override("node2", env={"NIC": "eth7", "TOKEN": {"env": "OWN"}})
    fleet.release("old")
    assert "groups.pool.overrides.node2.env.TOKEN: the variable" in fleet.serve(status=1).output

    fleet.env["OWN"] = "sesame"
    fleet.serve()

    assert fleet.events == ["node2 stops old", "node2 starts old"]
    assert fleet["node2"].engine().env["NIC"] == "eth7"
    assert [host.engine().secrets for host in fleet.hosts] == [{}, {"TOKEN": "sesame"}]


def test_groups_that_share_a_service_share_its_waves(serving):
    fleet = serving(4, gateway=True)
    fleet.groups = {"a": {"hosts": ["node1", "node2"]}, "b": {"hosts": ["node3", "node4"]}}
    fleet.release("new", group=["a", "b"], rollout={"wave": "50%"})

    done = fleet.serve()

    assert "Wave 1 of 3: node1\n" in done.output
    assert "Wave 2 of 3: node2, node3\n" in done.output
    fleet.assert_whole("new")


def test_narrowing_drains_the_hosts_that_leave_and_narrows_the_waves(serving):
    fleet = serving(4, gateway=True)
    settings = {"hosts": ["node[1-2]"], "rollout": {"wave": "50%", "canary": 0}}
    fleet.release("old", **settings)
    fleet.serve()
    assert (fleet.running(), fleet.gateway.open) == (["old", "old", None, None], ["node1", "node2"])

    fleet.release("new", **settings)
    assert "Wave 1 of 2: node1\n" in fleet.serve().output
    assert not fleet.lost_requests


def test_a_service_that_the_run_leaves_alone_may_be_on_a_failed_card(fleet):
    fleet.give_cards(2)
    for note in ("one", "two"):
        fleet.write(llm=fleet.service("a", cards=0), side=fleet.service(note, port=9000, cards=1))
        fleet.serve(*["--data=service=side"] * (note == "two"))
        fleet["node1"].cards[0].has_failed = True

    assert fleet.events == ["node1 stops one", "node1 starts two"]


def test_status_names_a_card_that_has_gone_from_under_a_replica(fleet):
    fleet.give_cards(2)
    fleet.release("only", replicas="fill")
    fleet.serve()

    fleet["node1"].cards.pop()

    assert fleet.report(status=1)["cards"][1]["problems"] == ["the driver no longer shows card 1."]


def test_fill_does_not_run_into_a_gateways_port(fleet):
    fleet.give_cards(2)
    fleet.release("only", replicas="fill", gateway={"host": "node1", "port": 8001})

    assert 'the gateway of "llm" has port 8001 here' in fleet.serve(status=1).output
