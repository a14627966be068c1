"""Command lines and playbooks that must not pass for a success."""

import os
import pty

import pytest

from tests.support.controller import PROJECT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "There is no terminal to confirm on. Pass -y"),
        (["--json"], "With --json, pass -y"),
        (["-y", "--limit", "pol"], '--limit pol matches no host or group. Did you mean "pool"?'),
        (["-y", "--exclude", "pool"], "--exclude leaves no host"),
        (["-y", "--no-wait"], "Leave out --no-wait"),
        ([PROJECT / "deploys/stop.py", "-y"], "One run cannot both serve and stop"),
    ],
)
def test_a_command_line_that_would_do_nothing_is_refused(fleet, options, message):
    fleet.release("only")

    refused = fleet.pyinfra("serve", *options, status=1)

    assert refused.output.count(message) == 1
    assert not fleet["node1"].root.exists()


def test_a_missing_secret_is_refused_before_any_change(fleet):
    fleet.release("only", api_key={"env": "NOT_SET_ANYWHERE"})

    refused = fleet.serve(status=1)

    assert "api_key: the variable NOT_SET_ANYWHERE is not set" in refused.output
    assert not fleet["node1"].root.exists()


@pytest.mark.parametrize(("typed", "status"), [(b"y\n", 1), (b"\x04", 1), (b"\n", 0)])
def test_only_enter_confirms(fleet, typed, status):
    fleet.release("only")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)

    with open(terminal) as stdin:
        outcome = fleet.pyinfra("serve", stdin=stdin, status=status)

    assert ("Not confirmed" in outcome.output) == bool(status)
    assert fleet["node1"].root.exists() != bool(status)
    os.close(keyboard)


def test_a_proving_step_without_a_name_is_refused(fleet):
    fleet.release("only")

    own = fleet.playbook("steps.roll_out(plan, [lambda server: None])")

    assert "Write each gate in prove with def" in fleet.pyinfra(own, "-y", status=1).output


def test_check_does_not_stand_in_for_the_checks_of_restart(fleet):
    fleet.release("only")

    own = fleet.playbook("steps.check(plan)", "steps.restart(plan)")

    assert "llm has not passed its gates here" in fleet.pyinfra(own, "--dry", status=1).output


@pytest.fixture
def tuned(fleet):
    fleet.release("only", tune={"args": {"size": ["a", "b"]}})
    return fleet


def test_check_does_not_choose_what_a_trial_stages(tuned):
    lines = ["steps.check(plan)", "steps.check_tuning(plan)", "steps.write_releases(plan)"]

    planned = tuned.pyinfra(tuned.playbook(*lines), "--dry")

    assert "of llm.tune" in planned.output


def test_staging_before_the_plan_of_a_trial_is_refused(tuned):
    own = tuned.playbook("steps.write_releases(plan)", "steps.tune(plan)")

    refused = tuned.pyinfra(own, "--dry", status=1)

    assert "Call check_tuning before the steps that stage" in refused.output
