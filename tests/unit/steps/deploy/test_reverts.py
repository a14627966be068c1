"""What a fleet is left with after a failed gate."""

from functools import partial

import pytest

FAULTS = {
    "exit 0 at start": ("start", {"exits_at_start": 0}),
    "a hang behind a healthy route": ("start", {"hangs": True}),
    "garbled answers": ("output", {"garbles": "always"}),
    "three times slower": ("slowdown", {"slower": 3}),
}


@pytest.mark.parametrize("place", [0, 2], ids=["on the canary", "on a late host"])
def test_each_fault_ends_with_the_whole_fleet_on_the_old_release(serving, place):
    fleet = serving(4, gateway=True)
    culprit, old = fleet.hosts[place], fleet["node1"].link("current")

    for name, (gate, fault) in FAULTS.items():
        before = fleet.starts()
        fleet.release("new", only_on=culprit.name, **fault)

        failed = fleet.serve(status=1)

        fleet.assert_whole("old")
        added = [now[len(had) :] for had, now in zip(before, fleet.starts(), strict=True)]
        assert added == [["new", "old"]] * (place + 1) + [[]] * (3 - place), name
        assert f'The rollout stopped at gate "{gate}" on {culprit.name}.' in failed.stderr
        assert f"llm is back on release {old}, and has been verified" in failed.stderr
        assert f"node4: llm is untouched, on release {old}" in failed.stderr
        assert [failed.row(host.name)[2:4] for host in fleet.hosts] == [[old, "serving"]] * 4
        assert fleet.summary(culprit.name)["gate"] == gate
        assert "--note new" in (fleet.results(culprit.name) / "replica-0/launch.sh").read_text()
        assert fleet.record()["hosts"][culprit.name]["gate"] == gate
        assert culprit.link("previous") is None
        assert (culprit.name, "new") not in fleet.served
        assert fleet.lost_requests == []


def test_the_host_that_failed_goes_back_at_once_and_the_canary_last(serving):
    fleet = serving(4, gateway=True)

    fleet.release("new", exits_at_start=1, only_on="node3", rollout={"wave": 2})
    fleet.serve(status=1)

    order = ["node3 starts old", "node2 is admitted", "node2 starts old", "node1 starts old"]
    assert sorted(order, key=fleet.events.index) == order
    assert fleet.lost_requests == []


def test_a_release_that_falls_at_its_first_real_request_is_taken_back(serving):
    fleet = serving(4, gateway=True)

    fleet.release("new", exits_at_real_request=True)
    failed = fleet.serve(status=1)

    assert 'stopped at gate "stability"' in failed.stderr
    fleet.assert_whole("old")
    assert fleet.starts()[3] == ["old"]


def test_an_engine_that_crashes_in_a_later_wave_counts_though_it_comes_back(serving):
    fleet = serving(2)
    fleet.at("benchmark", lambda: fleet["node1"].engine().crash(comes_back=True), on="node2")

    fleet.release("new")
    failed = fleet.serve(status=1)

    assert 'stopped at gate "stability" on node1' in failed.stderr
    fleet.assert_whole("old")


def test_the_revert_ends_where_the_old_release_no_longer_starts(serving):
    fleet = serving(4, gateway=True)
    fleet.behave("old", exits_at_start=1)

    fleet.release("new", exits_at_start=1, only_on="node4")
    failed = fleet.serve(status=1)

    assert fleet.running()[:2] == ["new", "new"]
    left_with = [str(fleet.record()["hosts"][host.name]["left_with"]) for host in fleet.hosts]
    assert ["STUCK: llm could not be reverted" in text for text in left_with] == [0, 0, 1, 1]
    assert "STUCK: llm could not be reverted" in failed.stderr
    assert [failed.row(host.name)[3] for host in fleet.hosts] == ["serving"] * 2 + ["failed"] * 2
    assert fleet.admitted() == [True, True, False, False]

    fleet.behave("old")
    fleet.rollback()
    fleet.assert_whole("old")


def test_an_old_release_that_no_longer_passes_its_checks_gets_no_requests(serving):
    fleet = serving(2, gateway=True)
    fleet.at("go_back", partial(fleet.behave, "old", answer="Lyon"))

    fleet.release("new", exits_at_start=1)
    failed = fleet.serve(status=1)

    assert "but its revert did not finish" in failed.stderr
    assert failed.row("node1")[3] == "unproven"
    assert (fleet.running(), fleet.admitted()) == (["old", "old"], [False, True])


def test_a_release_that_never_worked_does_not_become_previous(serving):
    fleet = serving()
    good = fleet["node1"].link("current")

    fleet.release("bad", exits_at_start=1)
    assert f"llm is back on release {good}" in fleet.serve(status=1).output

    fleet.release("fixed")
    fleet.serve()
    assert fleet["node1"].link("previous") == good


def test_a_renamed_service_is_started_again_if_its_heir_fails(serving):
    fleet = serving()

    fleet.write(heir=fleet.service("new", answer="Lyon"))
    fleet.serve(status=1)

    assert fleet.events == [
        *("node1 stops old", "node1 starts new", "node1 stops new", "node1 starts old")
    ]
    fleet.assert_whole("old")


def test_a_failed_start_is_stopped_even_when_its_log_cannot_be_saved(fleet):
    fleet.release("bad", exits_at_start=1)
    (fleet.folder / "results").write_text("not a folder")

    assert "no card has enough free memory" in fleet.serve(status=1).output
    assert fleet["node1"].engine() is None
