"""Ways in which stock pyinfra exits with 0, or with a traceback, having done nothing."""

import os
import signal

from tests.support.lab import wait_until


def test_a_missing_fleet_file_is_named(local):
    refused = local.inferfleet("serve", "nowhere.yaml", "-y", status=1)

    assert refused.stderr.splitlines()[-1].startswith("nowhere.yaml: no such fleet file.")


def test_ctrl_c_fails_the_run_and_spares_the_server(local):
    local.write(args={"hang": True})
    serving = local.start(local.playbook_argv("serve", "-y"), start_new_session=True)
    wait_until(local.requests)

    os.killpg(serving.pid, signal.SIGINT)

    assert local.finish(serving, status=130).stderr.count("Interrupted") == 1
    assert local.record()["outcome"] == "interrupted"
    assert local.starts()[0]["pid"] in local.processes()
