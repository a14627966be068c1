"""serve and restart, with an engine that is hung behind a healthy route."""

import json

import pytest

from tests.support.memory.fleet import PORT


def hang_until_restarted(fleet, host, **where):
    fleet.behave("old", hangs=True, only_on=host, **where)
    fleet.at("halt", lambda: fleet.behave("old"), on=host)


def test_a_dry_run_does_not_take_a_hung_engine_for_serving(serving):
    fleet = serving(2)
    fleet.behave("old", hangs=True, only_on="node2")

    dry = fleet.pyinfra("serve", "--dry", "--data=summary=json", "--data=exit_code=true", status=3)

    assert [row["state"] for row in dry.json["services"]] == ["serving", "hung"]
    assert "(it is hung)" in dry.json["plan"][0]["actions"][0]


@pytest.mark.parametrize("playbook", ["serve", "restart"])
def test_a_hung_host_goes_first_and_its_requests_are_not_waited_for(serving, playbook):
    fleet = serving(2, gateway=True)
    fleet["node2"].engine().stream_for(10_000)
    fleet.clients.clear()
    hang_until_restarted(fleet, "node2")
    began = fleet.clock.now

    fleet.pyinfra(playbook, "-y")

    assert fleet.events[:2] == ["node2 is drained", "node2 stops old"]
    assert list(map(len, fleet.starts())) == [1 + (playbook == "restart"), 2]
    # A minute passes between runs, and the timeout is two. A drain would take five more.
    assert 180 < fleet.clock.now - began < 240
    fleet.assert_whole("old")


def test_the_other_replicas_of_that_host_are_still_drained(fleet):
    fleet.release("old", replicas=2, watchdog=5)
    fleet.serve()
    fleet["node1"].engine(replica=0).stream_for(100)
    hang_until_restarted(fleet, "node1", only_at_port=PORT + 1)

    fleet.serve()

    assert fleet.starts() == [["old"] * 4]
    assert fleet.lost_requests == []


def test_an_engine_that_is_only_busy_is_left_running(serving):
    fleet = serving()
    fleet.behave("old", hangs=True)
    fleet["node1"].has_other_traffic = True

    assert fleet.serve().row("node1")[3] == "serving"

    assert ("node1", "hung_replicas") in fleet.requests
    assert fleet.starts() == [["old"]]


def test_restart_now_waits_for_nothing(serving):
    fleet = serving()
    fleet["node1"].engine().stream_for(10_000)
    hang_until_restarted(fleet, "node1")
    began = fleet.clock.now

    assert "cutting 1 request" in fleet.restart("--data=now=true").output

    assert fleet.clock.now - began < 70


@pytest.mark.parametrize(
    ("verdict", "starts"), [("hung", 2), ("failing", 2), ("verifying", 1), ("given up", 1)]
)
def test_serve_ends_with_a_replica_that_has_passed_whatever_the_watchdog_said(
    serving, verdict, starts
):
    fleet = serving()
    path = fleet["node1"].root / "services/llm/verdicts/0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"verdict": verdict}))

    (row,) = fleet.report(status=1)["replicas"]
    fleet.serve()

    assert (row["state"], row["host_throughput"]) == (verdict, None)
    assert (len(fleet["node1"].starts), fleet.report()["replicas"][0]["state"]) == (
        starts,
        "serving",
    )


def test_the_gateway_asks_the_watchdogs_only_while_they_are_on(serving):
    fleet = serving(2, gateway=True)
    config = fleet["lb"].root / "gateways/llm/haproxy.cfg"
    assert config.read_text().count('agent-port 19480 agent-inter 500ms agent-send "llm 0\\n"') == 2

    fleet.release("old", watchdog=False)
    fleet.serve()

    assert "agent" not in config.read_text()
    assert [unit for unit in fleet["node1"].units if "watchdog" in unit] == []
    assert (fleet.starts(), fleet.lost_requests) == ([["old"]] * 2, [])


def test_a_damaged_watchdog_is_drift_and_is_repaired_without_a_restart(serving):
    fleet = serving()
    code = fleet["node1"].root / "watchdog/watchdog.pyz"
    code.write_bytes(b"")

    (drift,) = fleet.report(status=3)["replicas"][0]["drift"]
    fleet.serve()

    assert drift == {"kind": "watchdog", "text": "its watchdog is not set up"}
    assert (code.read_bytes(), fleet.starts()) == (b"code", [["old"]])


def test_an_engine_that_is_frozen_whole_is_not_waited_for_as_if_it_were_loading(serving):
    fleet = serving()
    fleet.behave("old", keeps_loading=True)
    fleet.at("halt", lambda: fleet.behave("old"))

    assert "(it is hung)" in fleet.serve().output

    fleet.assert_whole("old")


def test_without_a_watchdog_a_hang_is_reported_and_nothing_is_restarted(fleet):
    fleet.release("old", watchdog=False)
    fleet.serve()
    fleet.behave("old", hangs=True)

    refused = fleet.serve(status=1)

    assert "inferfleet restart --now --limit node1 --service llm" in refused.stderr
    assert fleet.starts() == [["old"]]
    fleet.release("new", watchdog=False, rollout={"max_slowdown": None})
    fleet.serve()
    fleet.assert_whole("new")


def test_a_replica_that_the_watchdog_has_brought_back_since_the_survey_is_not_cut_off(serving):
    fleet = serving()
    fleet.behave("old", hangs=True)
    fleet.at("lock", lambda: setattr(fleet["node1"].engine(), "pid", 2))

    assert "the watchdog has restarted llm since the survey" in fleet.serve(status=1).stderr

    assert fleet.starts() == [["old"]]


def test_a_held_replica_that_fails_its_gates_is_not_let_in_as_it_is(serving):
    fleet = serving(2, gateway=True)
    fleet["node1"].engine().pid = 2
    fleet.behave("old", answer="Rome", only_on="node1")

    fleet.serve(status=1)

    assert (fleet.starts(), fleet.admitted()) == ([["old"] * 2, ["old"]], [False, True])
