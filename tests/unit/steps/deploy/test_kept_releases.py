"""rollback --to, and hosts that never ran the release that the others go back to."""

import json

import pytest

from tests.support.memory.fleet import Fleet

pytestmark = pytest.mark.long


def roll(fleet, *notes, options=(), **settings):
    """Returns each release's id on each host."""
    ids = {}
    for note in notes:
        fleet.release(note, **settings)
        fleet.serve(*options)
        ids[note] = [host.link("current") for host in fleet.hosts]
    return ids


def with_cards(folder, *counts):
    fleet = Fleet(folder, hosts=len(counts))
    fleet.give_cards(*counts)
    return fleet


def releases(host):
    return {path.name for path in (host.root / "services/llm/releases").iterdir()}


def test_keep_says_how_far_back_a_rollback_can_go(serving):
    fleet = serving(1, gateway=True)
    ids = {n: i[0] for n, i in roll(fleet, "a", "b", "c", "d", rollout={"keep": 2}).items()}
    assert releases(fleet["node1"]) == {ids["b"], ids["c"], ids["d"]}
    assert fleet.report()["replicas"][0]["kept"] == [ids["c"], ids["b"]]
    refusal = fleet.rollback(f"--data=to={ids['a']}", status=1).output
    assert f"They keep:\n  {ids['c']}  llm: command, model-" in refusal

    fleet.rollback(f"--data=to={ids['b'][:6]}")
    fleet.assert_whole("b")
    assert "already" in fleet.rollback(f"--data=to={ids['b']}").output
    assert "already" in fleet.rollback().output
    fleet.rollback(f"--data=to={ids['c']}")
    fleet.assert_whole("c")

    last = roll(fleet, "e")["e"][0]
    assert releases(fleet["node1"]) == {ids["c"], last}


@pytest.mark.parametrize("named_by", [0, 1])
def test_any_hosts_id_takes_unequal_hosts_to_the_same_settings(folder, named_by):
    fleet, settings = Fleet(folder, hosts=2), {"replicas": "fill", "rollout": {"keep": 3}}
    fleet.give_cards(2, 1)
    ids = roll(fleet, "a", **settings)["a"]
    fleet.override("node1", env={"NIC": "eth7"})
    roll(fleet, "b", options=["--limit=node1"], **settings)
    roll(fleet, "b", "c", **settings)
    assert ids[0] != ids[1]

    fleet.rollback(f"--data=to={ids[named_by]}")

    fleet.assert_whole("a")
    assert [host.link("current") for host in fleet.hosts] == ids


@pytest.mark.parametrize("step", ["go_back", "verify", "close_checkpoint"])
def test_a_return_that_is_cut_short_is_finished_by_a_rerun(serving, step):
    fleet = serving(2, gateway=True)
    to = f"--data=to={fleet['node1'].link('current')}"
    roll(fleet, "a", "b", rollout={"keep": 2})
    fleet.at(step, fleet.kill, on="node2")
    fleet.rollback(to, status=-9)

    fleet.rollback(to)

    fleet.assert_whole("old")
    assert not fleet.lost_requests


def grown(folder, cards=None, between=lambda: None, **settings):
    """Two hosts have run "old" and then "new", and a third has been added."""
    fleet = Fleet(folder, hosts=3, gateway=True)
    if cards:
        fleet.give_cards(*cards)
    fleet.groups["pool"]["hosts"] = ["node1", "node2"]
    roll(fleet, "old", **settings)
    between()
    roll(fleet, "new", **settings)
    fleet.groups["pool"]["hosts"] = ["node1", "node2", "node3"]
    roll(fleet, "new", **settings)
    fleet.start_clients()
    return fleet


@pytest.mark.parametrize("first", [(), ("--exclude=node3",)])
def test_a_host_that_was_added_later_goes_back_with_the_rest(folder, first):
    fleet = grown(folder)

    done = fleet.rollback(*first).output + fleet.rollback().output

    assert "of llm from node1" in done
    fleet.assert_whole("old")
    assert not fleet.lost_requests
    fleet.release("old")
    fleet.serve()
    assert not fleet.events


def test_it_copies_from_a_host_whose_cards_it_has(folder):
    fleet = grown(folder, cards=(4, 2, 3), replicas="fill")

    assert "of llm from node2" in fleet.rollback().output

    fleet.assert_whole("old")
    assert fleet["node3"].placed() == ["0", "1"]


def test_it_is_stopped_if_no_release_suits_it(folder):
    fleet = grown(folder, cards=(2, 2, 1), replicas="fill")

    assert "has no earlier release here, and is stopped" in fleet.rollback().output

    assert (fleet.running(), fleet.gateway.open) == (["old", "old", None], ["node1", "node2"])
    assert not fleet.lost_requests
    fleet.rollback()
    assert not fleet.events


def test_it_is_stopped_if_the_old_model_cannot_reach_it(folder):
    fleet = grown(folder, between=lambda: (folder / "model/weights.bin").write_bytes(b"other"))

    assert "no host could send model-" in fleet.rollback().output

    assert fleet.running() == ["old", "old", None]


def test_a_rollback_never_leads_to_the_release_that_was_undone(folder):
    fleet = Fleet(folder, hosts=2)
    fleet.groups["pool"]["hosts"] = ["node1"]
    roll(fleet, "old", "bad")
    fleet.rollback()
    fleet.groups["pool"]["hosts"] = ["node1", "node2"]
    roll(fleet, "old")

    assert "no earlier release" in fleet.rollback(status=1).output
    fleet.assert_whole("old")


def test_a_host_that_skipped_a_release_while_drained_goes_back_with_the_rest(serving):
    fleet = serving(3, gateway=True)
    fleet.drain("node2")
    roll(fleet, "two", "three")
    fleet.undrain()

    fleet.rollback()

    fleet.assert_whole("two")


def test_a_host_that_was_reshaped_since_does_not_keep_the_bad_release(folder):
    fleet = with_cards(folder, 2, 2)
    roll(fleet, "old", "bad", replicas="fill")
    for has_failed in (True, False):
        fleet["node2"].cards[1].has_failed = has_failed
        fleet.serve()

    fleet.rollback()

    fleet.assert_whole("old")


def test_a_change_of_one_hosts_override_is_rolled_back_alone(serving):
    fleet = serving(2)
    roll(fleet, "new")
    fleet.override("node1", env={"NIC": "eth7"})
    roll(fleet, "new")

    fleet.rollback()

    assert fleet.events == ["node1 stops new", "node1 starts new"]


def test_a_change_of_cards_is_rolled_back_and_a_move_off_a_failed_card_is_no_change(folder):
    fleet = with_cards(folder, 3)
    roll(fleet, "one", "two", cards=[0])
    roll(fleet, "two", cards=[1, 2], tensor_parallel=1)
    fleet["node1"].cards[1].has_failed = True
    fleet.serve()
    assert fleet["node1"].placed() == ["2"]

    fleet.rollback()

    assert (fleet.running(), fleet["node1"].placed()) == (["two"], ["0"])


def test_releases_from_before_revisions_are_matched_by_their_rollout(folder):
    fleet = with_cards(folder, 2, 1)
    to = f"--data=to={roll(fleet, 'old')['old'][0]}"
    for path in (host.root / "services/llm/state.json" for host in fleet.hosts):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": None}))
    assert "Drain or --exclude this host" in fleet.rollback(to, status=1).output
    roll(fleet, "new")

    fleet.rollback(to)

    fleet.assert_whole("old")


@pytest.mark.long
def test_a_release_that_names_its_host_has_one_id_and_is_not_copied(folder):
    fleet = grown(folder, env={"WHO": "{host}"})
    currents = [host.root / "services/llm/current" for host in fleet.hosts]
    assert len({current.resolve().name for current in currents}) == 1

    assert "has no earlier release here, and is stopped" in fleet.rollback().output

    assert fleet.running() == ["old", "old", None]
    assert "export WHO=node2\n" in (currents[1] / "launch-0.sh").read_text()
