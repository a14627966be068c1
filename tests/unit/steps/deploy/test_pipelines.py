"""What a pipeline reads from a dry run, and when a user's own gate runs."""

import sys

DRY = ("--dry", "--data=summary=json", "--data=exit_code=true")
GATE = """
from pyinfra import host
import limits

def mine(llm):
    with open("ran", "a") as log:
        print(host.name, llm.host, {limit}, limits.MOST, file=log)  # {comment}

steps.stage(plan)
steps.roll_out(plan, prove=[steps.check_answers, mine])
"""


def test_a_dry_run_gives_its_plan_and_says_whether_there_is_work(serving):
    fleet = serving(2)
    assert fleet.pyinfra("serve", *DRY).json["plan"] == []
    old = fleet["node1"].link("current")
    fleet.release("new", replicas=2)

    first, second = fleet.pyinfra("serve", *DRY, status=3).json["plan"]

    (switch,) = first["services"]
    assert (first["host"], switch["service"], switch["wave"]) == ("node1", "llm", 1)
    assert (switch["from"]["release"], switch["to"]["replicas"]) == (old, 2)
    assert switch["changes"] == ["~ replicas 1 -> 2", "- --note old", "+ --note new"]
    assert second["services"][0]["wave"] == 2
    assert f"write release {switch['to']['release']} of llm" in first["actions"]
    assert fleet.starts() == [["old"]] * 2
    assert "Add --dry" in fleet.serve(DRY[2], status=1).output


def test_results_to_fetch_and_a_stopped_service_are_no_work(serving):
    fleet = serving(1)
    (fleet.folder / "results").rename(fleet.folder / "elsewhere")
    fleet.pyinfra("serve", *DRY)
    fleet.pyinfra("stop", *DRY, status=3)

    fleet.pyinfra("stop", "-y")

    fleet.pyinfra("stop", *DRY)


def test_a_playbooks_own_operation_is_work(serving):
    fleet = serving(1)
    own = fleet.playbook("from pyinfra.operations import server", "server.shell('true')")

    fleet.pyinfra(own, *DRY, status=3)


def test_a_gate_knows_its_host_and_runs_again_when_its_code_changes(serving, monkeypatch):
    fleet = serving(1)
    edits = [(1, "a", 1), (1, "other words", 1), (20, "a", 1), (20, "a", 300)]

    for limit, comment, most in edits:
        monkeypatch.delitem(sys.modules, "limits", raising=False)
        (fleet.folder / "limits.py").write_text(f"MOST = {most}")
        fleet.pyinfra(fleet.playbook(GATE.format(limit=limit, comment=comment)), "-y")
    ran = (fleet.folder / "ran").read_text().splitlines()

    assert ran == ["node1 node1 1 1", "node1 node1 20 1", "node1 node1 20 300"]
    assert fleet.starts() == [["old"]]
