"""What rollback and restart go by."""

import shutil

from tests.support.memory.fleet import PORT

KEY = {"env": "LLM_KEY"}


def test_both_go_in_waves_behind_the_gateway_and_a_second_rollback_does_nothing(serving):
    fleet = serving(2, gateway=True)
    fleet.release("new")
    fleet.serve()

    fleet.restart()
    fleet.rollback()

    steps = ("is drained", "stops new", "starts old", "is admitted")
    assert fleet.events == [f"{host} {step}" for host in ("node1", "node2") for step in steps]
    assert "rolled back already" in fleet.rollback().stdout
    assert fleet.starts() == [["old", "new", "new", "old"]] * 2
    assert fleet.lost_requests == []
    fleet.assert_whole("old")


def test_a_restart_that_fails_goes_no_further(serving):
    fleet = serving(2)
    fleet.behave("old", answer="Lyon")

    failed = fleet.restart(status=1)

    assert 'stopped at gate "verification" on node1' in failed.output
    assert fleet.starts()[1] == ["old"]


def test_rollback_undoes_the_last_rollout_whatever_the_controller_s_clock_said(fleet):
    def serve(llm, two, *first):
        fleet.write(llm=fleet.service(llm), two=fleet.service(two, port=PORT + 1))
        fleet.pyinfra(fleet.playbook(*first, "steps.stage(plan)", "steps.roll_out(plan)"), "-y")
        return releases()

    def releases():
        return [fleet["node1"].link("current", name) for name in ("llm", "two")]

    serve("old", "old")
    before = serve("new", "old", "plan.run.id = '20990101-000000-0000'")
    serve("new", "new")

    fleet.rollback()

    assert releases() == before


def test_rollback_goes_by_the_links_where_a_host_has_no_checkpoints(serving):
    fleet = serving()
    assert "llm has no earlier release" in fleet.rollback(status=1).output
    fleet.release("new")
    fleet.serve()
    # What a host holds that was deployed before there were any.
    home = fleet["node1"].root / "services/llm"
    shutil.rmtree(home / "checkpoints")
    for marker in home.glob("releases/*/.from-inferfleet"):
        marker.unlink()
        marker.touch()

    for _ in range(2):
        fleet.rollback()

    assert fleet.starts() == [["old", "new", "old"]]
    fleet.release("old")
    fleet.pyinfra("status", "-y")

    fleet.release("locked", api_key=KEY)
    fleet.serve()
    assert "would let anyone in" in fleet.rollback(status=1).output


def test_rollback_fails_if_the_earlier_release_now_lets_anyone_in(fleet):
    for note in ("old", "new"):
        fleet.release(note, api_key=KEY, bind="0.0.0.0")
        fleet.serve()
    fleet.behave("old", ignores_key=True)

    failed = fleet.rollback(status=1)

    assert 'stopped at gate "api_key"' in failed.output
    fleet.assert_whole("new")


def test_rollback_undoes_an_interrupted_rollout_once(serving):
    fleet = serving()
    fleet.release("two")
    fleet.serve()
    fleet.release("three", hangs=True)
    fleet.at("ready", fleet.kill)
    fleet.serve(status=-9)
    assert "was cut short" in fleet.restart(status=1).output

    for _ in range(2):
        assert fleet.rollback().row("node1")[3] == "serving"

    assert fleet.starts() == [["old", "two", "three", "two"]]


def test_an_undone_rollout_leaves_the_results_of_the_release_that_is_back(serving):
    fleet = serving()
    (good,) = fleet.runs()
    # The rollout is cut short once its release has passed.
    fleet.release("new")
    fleet.at("close_checkpoint", fleet.kill)
    fleet.serve(status=-9)

    undone = fleet.rollback()

    assert undone.row("node1")[-1] == f"results/{good.name}"
