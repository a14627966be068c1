"""Replicas that span hosts. node1 and node3 are the heads."""

import pytest

from tests.support.memory.fleet import CHECKS, Fleet

pytestmark = pytest.mark.long

HEADS = [True, False, True, False]


@pytest.fixture
def pairs(serving):
    fleet = serving(4, gateway=True, per_replica=2)
    yield fleet
    assert all(len(notes) == 1 for notes in fleet.joined)


def assert_whole(fleet, note):
    assert (fleet.running(), fleet.admitted()) == ([note] * 4, HEADS)
    for host in fleet.hosts:
        assert host.is_proved()
        assert [one.is_live for one in host.engine().partners] == [True, True]


def test_a_release_goes_out_one_replica_at_a_time(pairs):
    pairs.span("new")

    output = pairs.serve().output

    assert_whole(pairs, "new")
    assert pairs.lost_requests == []
    assert pairs.events == [
        event
        for head, worker in (("node1", "node2"), ("node3", "node4"))
        for event in (
            f"{head} is drained",
            *(f"{head} stops old", f"{worker} stops old"),
            *(f"{head} starts new", f"{worker} starts new"),
            f"{head} is admitted",
        )
    ]
    assert len({host.link("current") for host in pairs.hosts}) == 1
    assert "llm on node1:" in output
    assert ["completed" in pairs.summary(host.name) for host in pairs.hosts] == HEADS
    assert "on 4 hosts" in (pairs.runs()[-1] / "report.html").read_text()

    pairs.serve()
    assert pairs.events == []
    assert not {step for _, step in pairs.requests} & {"lock", "try_peer"}
    rows = pairs.report()["replicas"]
    assert [(row["rank"], row["head"], row["answer"] is not None) for row in rows[:2]] == [
        (0, "node1", True),
        (1, "node1", False),
    ]


def test_a_failure_on_one_worker_is_shown_with_its_log_and_reverts_all(pairs):
    pairs.span("bad", exits_at_start=3, only_on="node4")

    failed = pairs.serve(status=1).stderr

    assert "node4: llm: rank 1 exited (exit status 3)." in failed
    assert "no card has enough free memory" in failed
    assert 'stopped at gate "start" on node4.' in failed
    assert_whole(pairs, "old")
    assert pairs.lost_requests == []


def test_a_failure_of_a_head_shows_its_workers_logs_too(pairs):
    pairs.span("bad", answer="Rome")

    assert "On node2, a worker of its replica:" in pairs.serve(status=1).stderr

    assert_whole(pairs, "old")
    assert pairs.starts()[2:] == [["old"]] * 2


@pytest.mark.parametrize("fault", [{"exits_at_start": 1, "only_on": "node2"}, {"hangs": True}])
def test_a_first_start_that_fails_leaves_no_rank_running(folder, fault):
    fleet = Fleet(folder, hosts=2)
    fleet.span("bad", **fault)

    fleet.serve(status=1)

    assert [host.engine() for host in fleet.hosts] == [None, None]


@pytest.mark.parametrize("host", ["node3", "node4"])
def test_a_rank_that_has_restarted_alone_restarts_its_replica_first(pairs, host):
    pairs[host].reboot()
    pairs.span("new")

    pairs.serve()

    assert_whole(pairs, "new")
    assert [event for event in pairs.events if "starts" in event][:2] == [
        "node3 starts new",
        "node4 starts new",
    ]


def test_one_rank_that_must_start_takes_its_replica_and_no_other(pairs):
    pairs.override("node2", env={"NCCL_IB_GID_INDEX": "3"})
    pairs.span("old")

    assert "(node2 must start)" in pairs.serve().output

    assert_whole(pairs, "old")
    assert list(map(len, pairs.starts())) == [2, 2, 1, 1]


def test_new_checks_restart_no_rank_whether_they_pass_or_not(pairs):
    pairs.span("old", checks=[*CHECKS, {"prompt": "Again?", "contains": "Paris"}])
    pairs.serve()
    pairs.span("old", checks=[{"prompt": "Italy?", "contains": "Rome"}])
    pairs.serve(status=1)
    pairs.span("old")
    pairs.serve()

    assert (pairs.starts(), pairs.admitted()) == ([["old"]] * 4, HEADS)
    assert pairs.lost_requests == []


def test_limit_and_exclude_go_by_whole_replicas(pairs):
    pairs.span("new")
    assert "--limit takes in node3 too" in pairs.serve("--limit=node4").output
    assert pairs.running() == ["old", "old", "new", "new"]

    pairs.span("newer")
    assert "--exclude takes in node4 too" in pairs.serve("--exclude=node3").output
    assert pairs.running() == ["newer", "newer", "new", "new"]
    assert pairs.lost_requests == []


def test_restart_and_rollback_go_by_whole_replicas(pairs):
    pairs.span("new")
    pairs.serve()

    pairs.restart("--limit=node2")
    assert list(map(len, pairs.starts())) == [3, 3, 2, 2]
    assert_whole(pairs, "new")

    pairs.rollback()
    assert_whole(pairs, "old")
    assert pairs.lost_requests == []


def test_a_drain_of_a_worker_waits_for_the_requests_of_its_head(pairs):
    pairs.drain("node2")

    assert (pairs.running(), pairs.lost_requests) == ([None, None, "old", "old"], [])
    pairs.span("new")
    pairs.serve()
    assert pairs.running() == [None, None, "new", "new"]

    pairs.undrain("--limit=node1")
    assert_whole(pairs, "new")


def test_an_unreachable_worker_has_its_replica_passed_over(pairs):
    pairs["node2"].vanish()
    pairs.span("new", rollout={"max_unreachable": 1})

    output = pairs.serve(status=1).output

    assert "node1: passed over for llm, as it is incomplete: node2 does not answer" in output
    assert pairs.running() == ["old", "old", "new", "new"]


def test_a_replica_stays_stopped_while_a_lost_host_may_run_the_other_release(pairs):
    pairs.at("warm_up", pairs["node4"].vanish, on="node3")
    pairs.span("new")

    assert "its replica lacks node4" in pairs.serve(status=1).stderr
    assert pairs.running() == ["old", "old", None, "new"]

    pairs["node4"].is_reachable = True
    pairs.serve()
    assert_whole(pairs, "new")


def test_a_spare_takes_the_place_of_a_host_that_is_out(with_spare):
    fleet = with_spare
    assert fleet.report()["replicas"][-1]["state"] == "spare"

    fleet["node1"].vanish()
    fleet.override("node1", out="a dead card")
    fleet.span("old")
    fleet.serve()

    assert list(map(len, fleet.starts())) == [1, 2, 1, 1, 1]
    assert fleet.gateway.open == ["node3", "node5"]

    fleet["node1"].is_reachable = True
    fleet.override("node1")
    fleet.span("old")
    assert "one replica with node5" in fleet.serve("--limit=node1", status=1).stderr
    fleet.serve()
    assert (fleet.running(), fleet.gateway.open) == (["old"] * 4 + [None], ["node1", "node3"])


def test_single_hosts_are_paired_and_parted_again_without_a_lost_request(serving):
    fleet = serving(4, gateway=True)
    fleet.span("bad", exits_at_start=1, only_on="node4", rollout={"max_slowdown": None})
    fleet.serve(status=1)
    fleet.assert_whole("old")

    fleet.span("new")
    fleet.serve()
    assert_whole(fleet, "new")

    fleet.rollback()
    fleet.assert_whole("old")
    assert fleet.lost_requests == []


def test_new_partners_for_all_draw_a_warning_and_can_be_reverted(pairs):
    pairs.groups["pool"]["hosts"] = ["node1", "node3", "node2", "node4"]
    pairs.span("old")
    pairs.at("ready", lambda: pairs["node4"].engine().crash(), on="node2")

    assert "2 replicas of llm stop at once" in pairs.serve(status=1).output

    assert_whole(pairs, "old")


@pytest.mark.parametrize(
    ("facts", "status", "text"),
    [
        ({"network_fault": "connect"}, 1, "node1: it cannot connect to node2, at 192.0.2.2."),
        ({"network_fault": "carry"}, 1, "large packets do not get to node2"),
        ({"address": "198.51.100.2"}, 1, "groups.pool.network: node2 has no address in it."),
        ({"mtu": 9000}, 0, "the MTU is 1500 on node1, 9000 on node2."),
    ],
)
def test_the_network_is_checked_before_anything_stops(serving, facts, status, text):
    fleet = serving(2, per_replica=2)
    vars(fleet["node2"]).update(facts)
    fleet.groups["pool"]["network"] = "192.0.2.0/24"
    fleet.span("new")

    assert text in fleet.serve(status=status).output
    assert fleet.running() == ["old" if status else "new"] * 2


def test_unequal_cards_are_refused_and_rdma_ports_are_used(folder):
    fleet = Fleet(folder, hosts=2)
    fleet.give_cards(4, 2)
    fleet.span("only")
    refusal = "2 x NVIDIA H100 80GB HBM3 here, and 4 x NVIDIA H100 80GB HBM3 on its head, node1."
    assert refusal in fleet.serve(status=1).stderr

    fleet["node1"].rdma, fleet["node2"].rdma = ["mlx5_0:1"], ["mlx5_2:1"]
    fleet.span("only", tensor_parallel=2)
    line = "node2:7:7 [0] NCCL INFO Using network Socket"
    fleet.at("ready", lambda: fleet["node2"].engine().log.append(line))
    output = fleet.serve().output

    assert [host.engine().env["NCCL_IB_HCA"] for host in fleet.hosts] == ["=mlx5_0:1", "=mlx5_2:1"]
    (warning,) = (line for line in output.splitlines() if "fallen back from RDMA" in line)
    assert "node2" in warning
    # Its worker's cards are not known here, and the head's alone must not pass for all.
    assert "energy_j" not in fleet.summary("node1")["telemetry"]


def test_a_busy_head_that_misses_its_health_check_is_waited_for(pairs):
    pairs.behave("old", keeps_loading=True)
    pairs.at("hung_replicas", lambda: pairs.behave("old"))

    pairs.serve()

    assert (pairs.starts(), pairs.lost_requests) == ([["old"]] * 4, [])


def test_a_reboot_after_a_replica_has_passed_stops_the_rollout(serving):
    fleet = serving(6, gateway=True, per_replica=2)
    fleet.at("ready", fleet["node2"].reboot, on="node3")
    fleet.span("new")

    assert "node2: llm: the engine exited after it had passed" in fleet.serve(status=1).stderr

    assert (fleet.running(), fleet.starts()[4]) == (["old"] * 6, ["old"])


def test_a_head_gets_no_request_until_its_workers_have_passed(pairs):
    pairs.at("set_proof", pairs["node2"].vanish, on="node2", nth=2)
    pairs.span("new")

    pairs.serve(status=1)

    assert ("node1", "new") not in pairs.served


def test_another_service_on_the_same_hosts_is_updated_one_host_at_a_time(serving):
    fleet = serving(2, gateway=True)

    def write(note):
        big = fleet.service(note, hosts_per_replica=2, port=9000, gateway=None)
        fleet.write(llm=fleet.service(note), big=big | {"command": [*big["command"], "{rank}"]})

    for note in ("old", "new"):
        write(note)
        assert "stop at once" not in fleet.serve().output

    assert fleet.running("big") == fleet.running("llm") == ["new", "new"]
    assert fleet.lost_requests == []


@pytest.fixture
def with_spare(serving):
    return serving(5, gateway=True, per_replica=2)


def test_a_live_head_that_is_put_out_is_drained_before_its_worker_stops(with_spare):
    with_spare.override("node1", out="a new fan")
    with_spare.span("old")

    with_spare.serve()

    assert (with_spare.gateway.open, with_spare.lost_requests) == (["node3", "node5"], [])


def test_a_spare_is_not_taken_from_a_replica_that_serves(with_spare):
    with_spare.override("node4", out="dead")
    with_spare.span("old")
    with_spare.serve()
    with_spare.override("node2", out="dead too")
    with_spare.span("old")

    assert "one replica with node3" in with_spare.serve(status=1).stderr
    assert with_spare.lost_requests == []


def test_a_spare_serves_until_the_repaired_host_is_undrained(with_spare):
    fleet = with_spare
    fleet.drain("node2")
    fleet.override("node2", out="a new fan")
    fleet.span("old")
    fleet.undrain("--limit=node1")
    fleet.override("node2")
    fleet.span("old")

    fleet.serve()
    assert fleet.running() == ["old", None, "old", "old", "old"]

    fleet.undrain()
    assert (fleet.running(), fleet.lost_requests) == (["old"] * 4 + [None], [])


def test_a_revert_starts_the_rank_that_was_stopped_by_hand_too(pairs):
    pairs["node2"].stop_by_hand()
    pairs.span("bad", answer="Rome")

    assert "STUCK" not in pairs.serve(status=1).stderr

    assert_whole(pairs, "old")


def test_a_rollback_that_would_part_a_replica_is_refused(pairs):
    pairs.override("node2", env={"NCCL_IB_GID_INDEX": "3"})
    pairs.span("old")
    pairs.serve()

    assert "cannot go back without node1" in pairs.rollback(status=1).stderr
    assert pairs.events == []
