"""Hosts that are away or get lost, and the run after one that was cut short."""

import pytest

from tests.support.memory.fleet import PORT, WORKLOAD, Fleet


def test_an_unreachable_host_stops_a_rollout_unless_it_is_allowed_for(serving):
    fleet = serving(4, gateway=True)
    fleet["node2"].vanish()

    fleet.release("new", rollout={"wave": 3})
    assert fleet.serve(status=1).stderr.endswith("No host was changed.\n")

    fleet.release("new", rollout={"wave": 3, "max_unreachable": 1})
    assert "Going on without node2" in fleet.serve(status=1).output
    report = fleet.pyinfra("status", "-y", "--data=status=json", status=1).json

    states = [row["state"] for row in report["replicas"]]
    assert states == ["serving", "unreachable", "serving", "serving"]
    assert (fleet.running(), fleet.admitted()) == (["new", "old", "new", "new"], [True] * 4)


def test_a_dropped_connection_and_a_reboot_do_not_fail_a_rollout(serving):
    fleet = serving(2)
    fleet.at("switch", fleet["node1"].drop_connections, on="node1")
    fleet.at("warm_up", fleet["node1"].reboot, on="node2")

    fleet.release("new")

    assert "Connecting again" in fleet.serve().output
    fleet.assert_whole("new")


def test_a_host_that_is_lost_fails_the_rollout_and_a_rerun_finishes_it(serving):
    fleet = serving(2, gateway=True)
    fleet.at("warm_up", fleet["node2"].vanish, on="node2")

    fleet.release("new")
    failed = fleet.serve(status=1)

    assert "node2: what it runs now is not known." in failed.stderr
    assert (fleet.running(), fleet.admitted()) == (["old", "new"], [True, False])

    fleet["node2"].is_reachable = True
    fleet.serve()
    fleet.assert_whole("new")


def test_hosts_go_back_without_a_gateway_that_is_lost(serving):
    fleet = serving(2, gateway=True)
    fleet.at("benchmark", fleet["lb"].vanish, on="node2")

    fleet.release("new")
    failed = fleet.serve(status=1)

    assert "Run again to bring the gateway up to date" in failed.stderr
    assert fleet.running() == ["old", "old"]


@pytest.mark.parametrize(("ending", "status"), [(Fleet.interrupt, 130), (Fleet.kill, -9)])
def test_the_next_run_finishes_an_interrupted_one(folder, ending, status):
    fleet = Fleet(folder, hosts=3)
    fleet.release("only", workload=WORKLOAD | {"requests": 8})
    fleet.at("ready", lambda: ending(fleet), nth=3)
    fleet.serve("--parallel", "1", status=status)

    assert fleet.serve().output.count("without a restart") == 3

    assert fleet.starts() == [["only"]] * 3
    assert [fleet.summary(host.name)["completed"] for host in fleet.hosts] == [8] * 3


def test_a_rerun_that_fails_puts_back_the_hosts_of_the_first_run_too(serving):
    fleet = serving(2, gateway=True)
    fleet.release("new", garbles="always", only_on="node2")
    fleet.at("ready", fleet.kill, on="node2")
    fleet.serve(status=-9)
    assert (fleet.running(), fleet.admitted()) == (["new", "new"], [True, False])

    fleet.serve(status=1)

    fleet.assert_whole("old")
    assert ("node2", "new") not in fleet.served
    assert fleet.lost_requests == []


def test_a_rollout_that_took_two_runs_goes_back_in_one(fleet):
    def write(note):
        fleet.write(llm=fleet.service(note), two=fleet.service(note, port=PORT + 1))

    write("old")
    fleet.serve()
    write("new")
    fleet.at("open_checkpoint", fleet.kill, nth=2)
    fleet.serve(status=-9)
    fleet.serve()

    fleet.rollback()

    assert fleet.running("llm") == fleet.running("two") == ["old"]


def test_a_later_failure_does_not_undo_a_rollout_that_was_only_left_to_close(serving):
    fleet = serving(2)
    fleet.release("new")
    fleet.at("close_checkpoint", fleet.kill, nth=2)
    fleet.serve(status=-9)

    fleet.release("bad", exits_at_start=1)
    fleet.serve(status=1)

    fleet.assert_whole("new")


def test_a_start_that_was_interrupted_and_then_fails_is_not_left_looping(fleet):
    fleet.release("slow", keeps_loading=True)
    fleet.at("ready", fleet.interrupt)
    fleet.serve(status=130)

    fleet.at("ready", fleet["node1"].engine().crash)

    assert "without a restart" in fleet.serve(status=1).stderr
    assert fleet["node1"].engine() is None


def test_a_host_that_has_changed_since_the_survey_is_not_touched(serving):
    fleet = serving(2)
    fleet.at("lock", fleet["node2"].stop_by_hand, on="node2")

    fleet.release("new")

    assert "someone else has deployed here since the survey" in fleet.serve(status=1).output
    assert fleet.starts() == [["old"]] * 2
