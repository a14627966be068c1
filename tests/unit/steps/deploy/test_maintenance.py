"""Hosts that are drained, out, stopped or retired."""

import pytest

pytestmark = pytest.mark.long


def test_a_drained_host_stays_out_until_it_is_undrained_onto_the_newer_release(serving):
    fleet = serving(3, gateway=True)

    fleet.drain("node2")
    assert fleet.events == ["node2 is drained", "node2 stops old"]
    fleet["node2"].reboot()
    fleet.release("new")
    assert "passed over for llm, as it is drained: a new fan" in fleet.serve().output
    fleet.restart()
    assert fleet.running() == ["new", None, "new"]
    row = fleet.report()["replicas"][1]
    assert (row["state"], row["out"][:9], row["drift"]) == ("drained", "a new fan", [])

    fleet.undrain("--limit=node2")

    assert fleet.events == ["node2 starts new", "node2 is admitted"]
    fleet.assert_whole("new")
    assert not fleet.lost_requests
    assert [row["out"] for row in fleet.report()["replicas"]] == [None] * 3
    assert "None of these hosts is drained" in fleet.undrain().output


@pytest.mark.parametrize("note", ["old", "new"])
def test_a_host_that_fails_its_gates_stays_drained(serving, note):
    fleet = serving(3, gateway=True)
    fleet.drain("node2")
    fleet.release(note, garbles="always", only_on="node2")

    fleet.undrain(status=1)

    assert (fleet.running(), fleet.gateway.open) == (["old", None, "old"], ["node1", "node3"])
    fleet.serve()
    assert fleet.running() == [note, None, note]
    assert not fleet.lost_requests


@pytest.mark.parametrize("step", ["set_gateway", "await_requests", "stop", "note"])
def test_a_drain_that_is_cut_short_holds_and_is_finished_by_a_rerun(serving, step):
    fleet = serving(3, gateway=True)
    fleet.at(step, fleet.kill)
    fleet.drain("node2", status=-9)
    fleet.release("new")

    fleet.serve()
    fleet.drain("node2")

    assert (fleet.starts()[1], fleet.running()) == (["old"], ["new", None, "new"])
    assert fleet.gateway.open == ["node1", "node3"]
    assert not fleet.lost_requests


@pytest.mark.parametrize("step", ["switch", "benchmark", "close_checkpoint", "unmark_drained"])
def test_an_undrain_that_is_cut_short_is_finished_by_a_rerun(serving, step):
    fleet = serving(2, gateway=True)
    fleet.drain("node2")
    fleet.at(step, fleet.kill)
    fleet.undrain(status=-9)

    fleet.undrain()

    fleet.assert_whole("old")
    assert fleet.report()["replicas"][1]["out"] is None


def test_a_drain_between_the_survey_and_the_lock_stops_a_serve(serving):
    fleet = serving(1)
    fleet.release("new")
    mark = fleet["node1"].root / "maintenance.json"
    fleet.at("lock", lambda: mark.write_text('{"drained": {"*": {"reason": "fan"}}}'))

    assert "since the survey" in fleet.serve(status=1).output
    mark.write_text('{"drai')
    assert "maintenance.json is damaged" in fleet.serve().output
    assert fleet.starts() == [["old"]]


def test_a_drained_hosts_faults_stop_no_deploy(serving):
    fleet = serving(2)
    fleet.give_cards(1, 1)
    fleet.release("old")
    fleet.serve()
    fleet.drain("node2")
    fleet["node2"].cards.clear()
    fleet.release("new")

    fleet.serve()

    assert fleet.running() == ["new", None]
    assert fleet.report()["replicas"][1]["state"] == "drained"


def test_drain_needs_hosts_and_a_reason(serving):
    fleet = serving(1)

    assert "--limit HOST" in fleet.pyinfra("drain", "-y", "--data=reason=x", status=1).output
    assert "--reason TEXT" in fleet.pyinfra("drain", "-y", "--limit=node1", status=1).output
    assert "Did you mean" not in fleet.drain("node2", status=1).output
    assert fleet.running() == ["old"]


def test_a_host_that_is_out_is_not_connected_to_and_leaves_the_gateway(serving):
    fleet = serving(2, gateway=True)
    fleet.override("node2", out="RMA 4711")
    fleet.release("old")
    fleet["node2"].vanish()

    assert "node2: passed over, as it is out: RMA 4711" in fleet.serve().output

    assert fleet.gateway.open == ["node1"]
    assert [(row["state"], row["out"]) for row in fleet.report()["replicas"]] == [
        ("serving", None),
        ("out", "RMA 4711"),
    ]
    fleet["node2"].is_reachable = True
    assert "Remove that key first" in fleet.undrain("--limit=node2", status=1).output
    fleet.pyinfra("stop", "-y", "--limit=node2")
    fleet.serve("--limit=node2")
    assert fleet.running() == ["old", None]


@pytest.mark.parametrize("playbook", ["stop", "remove"])
def test_stop_and_remove_drain(serving, playbook):
    fleet = serving(2, gateway=True)

    fleet.pyinfra(playbook, "-y", "--limit=node2")
    assert fleet.events == ["node2 is drained", "node2 stops old"]
    fleet.serve()

    fleet.assert_whole("old")
    assert not fleet.lost_requests


def test_a_stop_waits_for_streams_unless_told_not_to(serving):
    fleet = serving(2)
    for host in fleet.hosts:
        host.engine().stream_for(200)

    assert (
        "cutting 1 request." in fleet.pyinfra("stop", "-y", "--limit=node1", "--data=now=1").output
    )
    fleet.pyinfra("stop", "-y")

    assert fleet.lost_requests == ["a stream from node1 was cut"]


def test_a_gateway_that_is_gone_does_not_stand_in_the_way_of_a_stop(serving):
    fleet = serving(1, gateway=True)
    fleet["lb"].vanish()

    assert "without draining" in fleet.pyinfra("stop", "-y", status=1).output
    assert fleet.running() == [None]


def test_a_host_that_has_left_the_file_is_removed_by_name(serving):
    fleet = serving(2, gateway=True)
    fleet.groups["pool"]["hosts"].remove("node2")
    fleet.release("old")

    done = fleet.pyinfra("remove", "-y", "--limit=node2")

    assert "node2 is not in the fleet file" in done.output
    assert (fleet.running(), fleet.gateway.open) == (["old", None], ["node1"])
    assert not fleet["node2"].root.exists()
    assert not fleet.lost_requests
    fleet.report()


def test_serve_names_a_host_that_has_left_the_file_and_another_fleet_cannot_remove_it(serving):
    fleet = serving(2, gateway=True)
    fleet.groups["pool"]["hosts"].remove("node2")
    fleet.release("old")
    assert "inferfleet remove --limit node2" in fleet.serve().output

    fleet.name = "other"
    fleet.release("old", gateway=None)
    fleet.pyinfra("remove", "-y", "--limit=node2")

    assert fleet.running() == ["old", "old"]


def test_a_failed_undrain_does_not_revive_what_an_unfinished_rollout_noted(serving):
    fleet = serving(3, gateway=True)
    fleet.release("new")
    fleet.at("benchmark", fleet.kill, on="node2")
    fleet.serve(status=-9)
    fleet.drain("node2")
    fleet.serve()
    fleet.behave("new", garbles="always", only_on="node2")

    fleet.undrain(status=1)

    assert (fleet.running(), fleet.gateway.open) == (["new", None, "new"], ["node1", "node3"])


def test_undrain_touches_nothing_but_this_fleets_drained_hosts(serving):
    fleet = serving(1, gateway=True)
    fleet.release("old", gateway={"host": "lb", "port": 9090})
    fleet.undrain()
    assert ("lb", "set_gateway") not in fleet.requests

    fleet.drain("node1", "--data=service=llm")
    fleet.name = "other"
    fleet.write(side=fleet.service("side", port=9000, gateway=None))
    fleet.undrain()
    assert (fleet["node1"].root / "maintenance.json").exists()


def test_stop_names_the_host_that_it_leaves_out(serving):
    fleet = serving(2)
    fleet.override("node2", out="RMA")
    fleet.release("old")

    assert "node2: passed over, as it is out" in fleet.pyinfra("stop", "-y").output
