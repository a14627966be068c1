"""Which hosts get another's compile cache, and what happens when a start then fails."""

import json

import pytest

from tests.support.memory.fleet import Fleet


def cache(host):
    state = json.loads((host.root / "services/llm/state.json").read_text())
    return host.root / "caches" / (state["cache"] or "")


def compile_on(fleet, host):
    """In the next run, as its engine starts."""
    fleet.at("ready", lambda: (cache(fleet[host]) / "graph").write_text(host), on=host)


def compiled(fleet):
    return [[path.read_text() for path in host.root.glob("caches/*/graph")] for host in fleet.hosts]


def test_a_later_wave_has_the_cache_and_the_weights_before_it_is_drained(serving):
    fleet = serving(2, gateway=True)
    fleet.release("new")
    compile_on(fleet, "node1")

    fleet.serve()

    steps = [step for host, step in fleet.requests if host == "node2"]
    assert steps.index("unpack_cache") < steps.index("read_ahead") < steps.index("open_checkpoint")
    assert compiled(fleet) == [["node1"], ["node1"]]
    assert not [pack for host in fleet.hosts for pack in host.root.glob("packages/*")]


def test_sharing_can_be_turned_off(serving):
    fleet = serving(2)
    (cache(fleet["node1"]) / "graph").write_text("node1")
    fleet.release("new", rollout={"share_caches": False})

    fleet.serve()

    assert compiled(fleet) == [["node1"], []]


@pytest.mark.parametrize("difference", ["card", "launch", None])
def test_only_a_host_with_equal_cards_and_launch_gets_it(folder, difference):
    fleet = Fleet(folder, hosts=2)
    fleet.give_cards(1, 1)
    if difference == "card":
        fleet["node2"].cards[0].name = "NVIDIA L40S"
    if difference == "launch":
        fleet.override("node2", env={"NCCL_DEBUG": "INFO"})
    fleet.release("old")
    compile_on(fleet, "node1")
    fleet.serve("--limit=node1")

    fleet.serve()

    assert compiled(fleet) == [["node1"], [] if difference else ["node1"]]


def test_the_loss_of_the_holder_costs_only_the_cache(folder):
    fleet = Fleet(folder, hosts=2)
    fleet.release("old")
    compile_on(fleet, "node1")
    fleet.serve("--limit=node1")
    fleet.at("pack_cache", fleet["node1"].vanish)

    assert "node1 could not give it" in fleet.serve().output

    assert fleet.running() == ["old", "old"]


def test_a_cache_that_breaks_a_start_is_dropped(serving):
    fleet = serving()
    (cache(fleet["node1"]) / "graph").write_text("damaged")
    fleet.release("new", exits_at_start=1)
    fleet.at("start_again", lambda: fleet.behave("new"))

    assert "its compile cache broke the start, and was dropped" in fleet.serve().output

    assert fleet.starts() == [["old", "new", "new"]]
    assert [*fleet["node1"].root.glob("caches/*/*")] == []
    fleet.assert_whole("new")


def test_a_release_that_fails_without_it_too_leaves_the_cache_to_the_old_one(serving):
    fleet = serving()
    (cache(fleet["node1"]) / "graph").write_text("an hour's work")
    fleet.release("new", exits_at_start=1)

    fleet.serve(status=1)

    assert fleet.starts() == [["old", "new", "new", "old"]]
    assert (cache(fleet["node1"]) / "graph").read_text() == "an hour's work"
