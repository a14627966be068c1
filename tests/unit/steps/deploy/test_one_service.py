"""--service leaves the other services as they are."""

import pytest

ONLY = "--data=service=side"


@pytest.fixture
def two(serving):
    """Both services have a change waiting."""
    fleet = serving(2)
    fleet.write(llm=fleet.service("old"), side=fleet.service("one", port=9000))
    fleet.serve()
    fleet.write(llm=fleet.service("new"), side=fleet.service("two", port=9000))
    return fleet


def test_serve_restart_and_rollback(two):
    two.serve(ONLY)
    assert (two.running(), two.running("side")) == (["old"] * 2, ["two"] * 2)
    two.report(ONLY)
    two.report(status=3)
    two.restart(ONLY)
    two.serve("--data=service=llm")

    two.rollback(ONLY)

    assert (two.running(), two.running("side")) == (["new"] * 2, ["one"] * 2)
    assert two.starts() == [["old", "one", "two", "two", "new", "one"]] * 2


@pytest.mark.parametrize("playbook", ["stop", "remove"])
def test_stop_and_remove(two, playbook):
    two.pyinfra(playbook, "-y", ONLY)

    assert (two.running(), two.running("side")) == (["old"] * 2, [None] * 2)


def test_an_empty_name_does_not_mean_every_service(two):
    assert "--service is empty" in two.pyinfra("remove", "-y", "--data=service=", status=1).output


def test_drain_and_undrain(two):
    two.drain("node1", ONLY)
    two.serve()
    assert (two.running(), two.running("side")) == (["new"] * 2, [None, "two"])

    two.undrain()

    assert two.events == ["node1 starts two"]


def test_a_service_that_has_left_the_file_stays_unless_it_is_named(two):
    two.release("new")
    two.serve("--data=service=llm")
    assert two.running("side") == ["one"] * 2

    assert 'no service "sid"' in two.pyinfra("remove", "-y", "--data=service=sid", status=1).output
    two.pyinfra("remove", "-y", ONLY)

    assert (two.running(), two.running("side")) == (["new"] * 2, [None] * 2)


def test_another_groups_hosts_need_not_answer(serving):
    fleet = serving(2)
    fleet.groups = {"pool": {"hosts": ["node1"]}, "far": {"hosts": ["node2"]}}
    fleet.write(llm=fleet.service("new"), side=fleet.service("side", group="far"))
    fleet["node2"].vanish()

    fleet.serve("--data=service=llm")

    assert fleet.running() == ["new", "old"]
