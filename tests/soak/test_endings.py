"""Engines that hang, and output that cannot be written, under every command."""

import os
import signal
from contextlib import suppress

import pytest

from tests.support.controller import BIN, free_port, json_lines


def test_status_waits_for_services_that_hang_together(local):
    local.write_services(**{name: local.service(port=free_port()) for name in "abc"})
    local.serve()

    def states(*options):
        rows = local.inferfleet("status", "--json", *options, status=1).json["replicas"]
        return [(row["state"], "raise --timeout" in (row["error"] or "")) for row in rows]

    for log in local.root.glob("services/*/work/0/starts.log"):
        os.kill(json_lines(log)[-1]["pid"], signal.SIGUSR1)
    assert states() == [("failing", False)] * 3
    assert states("--timeout=15") == [("failing", True)] * 3

    # Each health route now takes 5 s to time out, and the survey has 14 s.
    for pid in local.processes():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    assert states("--timeout=21") == [("not answering", False)] * 3


def test_pyinfra_finishes_a_rollout_after_its_reader_has_gone(local):
    local.write()
    serving = local.start(local.playbook_argv("serve", "-y"))
    next(line for line in serving.stderr if "Roll out" in line)

    serving.stdout.close()
    serving.stderr.close()

    assert serving.wait(timeout=600) == 0
    assert local.inferfleet("status").row("@local")[3] == "serving"


@pytest.mark.parametrize("where", [">&-", ">/dev/full"])
def test_no_command_succeeds_with_its_output_lost(local, where):
    local.write()
    load = f"load http://127.0.0.1:{local.port} --requests 2"
    hosts = ["serve -y", "status", "status --json", "check", "history", "logs", "bench -y", load]
    own = ["validate", "render", "schema", "init lab", "completion bash", "--help", "--version"]

    for command in (*hosts, *own, "stop -y --json", "remove -y"):
        lost = local.start(["sh", "-c", f"{BIN}/inferfleet {command} {where}"])
        assert "Cannot write to standard output" in local.finish(lost, 1, timeout=120).stderr

    assert not local.root.exists()
