"""A command comes to its own end, whatever its reader and its hosts do."""

import socket

from tests.support.controller import BIN, Controller


def test_a_closed_pipe_does_not_cut_a_rollout_short(local):
    local.write()
    serving = local.start([BIN / "inferfleet", "serve", "-y"])
    next(line for line in serving.stderr if "install supervisor" in line)

    serving.stdout.close()
    serving.stderr.close()

    assert serving.wait(timeout=600) == 0
    lost = local.start(["sh", "-c", f"{BIN}/inferfleet status --json >/dev/full"])
    said = local.finish(lost, status=1).stderr
    assert "Cannot write to standard output: No space left" in said
    assert "llm is" not in said


def test_status_gives_up_on_a_host_that_says_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ssh = {"port": silent.getsockname()[1], "known_hosts": "known"}
        controller = Controller(tmp_path, ["127.0.0.1"], ssh)
        controller.write()

        ended = controller.inferfleet("status", "--timeout=3", status=1)

    assert ended.row("127.0.0.1")[3] == "unreachable"
    assert "the login timed out 1 s into the run" in ended.stderr
