"""Ways in which stock pyinfra exits with 0, or with a traceback, having done nothing."""

import os
import pty
import signal

import pytest

from tests.support.controller import PROJECT
from tests.support.lab import wait_until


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
def test_a_command_line_that_would_do_nothing_is_refused(local, options, message):
    local.write()

    refused = local.pyinfra("serve", *options, status=1)

    assert refused.output.count(message) == 1
    assert not local.root.exists()


def test_a_missing_fleet_file_is_named(local):
    refused = local.inferfleet("serve", "nowhere.yaml", "-y", status=1)

    assert refused.stderr.splitlines()[-1].startswith("nowhere.yaml: no such fleet file.")


def test_a_missing_secret_is_refused_before_any_change(local):
    local.write(api_key={"env": "NOT_SET_ANYWHERE"})

    refused = local.serve(status=1)

    assert "api_key: the variable NOT_SET_ANYWHERE is not set" in refused.output
    assert not local.root.exists()


@pytest.mark.parametrize(("typed", "status"), [(b"y\n", 1), (b"\x04", 1), (b"\n", 0)])
def test_only_enter_confirms(local, typed, status):
    local.write()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)

    outcome = local.finish(local.start(local.playbook_argv("serve"), stdin=terminal), status)

    assert ("Not confirmed" in outcome.output) == bool(status)
    assert local.root.exists() != bool(status)
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_c_fails_the_run_and_spares_the_server(local):
    local.write(args={"hang": True})
    serving = local.start(local.playbook_argv("serve", "-y"), start_new_session=True)
    wait_until(local.requests)

    os.killpg(serving.pid, signal.SIGINT)

    assert local.finish(serving, status=130).stderr.count("Interrupted") == 1
    assert local.record()["outcome"] == "interrupted"
    assert local.starts()[0]["pid"] in local.processes()


def test_a_proving_step_without_a_name_is_refused(local):
    local.write()
    playbook = "from inferfleet import steps\nsteps.roll_out(steps.survey(), [lambda server: None])"
    (local.folder / "own.py").write_text(playbook)

    assert "write each with def" in local.pyinfra("own.py", "-y", status=1).output
