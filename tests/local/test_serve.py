"""The playbooks on this machine, under supervisord, with the scripted engine."""

import json
import os
import resource
import signal

import pytest

from tests.support.controller import AWKWARD, json_lines
from tests.support.lab import wait_until


def test_serve_proves_once_and_remove_leaves_nothing(local):
    local.env.update(LLM_KEY="sesame-1234", UNRELATED="from the operator's shell", TOKEN=AWKWARD)
    local.prefix = ["prlimit", "--nofile=1024:"]
    (local.folder / AWKWARD).write_text("attached")
    local.write(
        args={"note": AWKWARD, "leak": True, "worker": True, "load-seconds": 0.3},
        env={"TEXT": AWKWARD, "TOKEN": {"env": "TOKEN"}},
        files=["engine.py", AWKWARD],
        api_key={"env": "LLM_KEY"},
        request={"top_k": 5},
    )
    assert "will start and verify" in local.pyinfra("serve", "--dry").output
    assert not local.root.exists()

    served = local.inferfleet("serve", "-y")

    (start,) = local.starts()
    assert (start["argv"][-5], start["env"]["TEXT"]) == (AWKWARD, AWKWARD)
    assert start["env"]["TOKEN"] == AWKWARD
    assert (local.home / "work/0" / AWKWARD).read_text() == "attached"
    files, most = resource.prlimit(start["pid"], resource.RLIMIT_NOFILE)
    assert files == min(65535, most)
    assert "UNRELATED" not in start["env"]
    # One for readiness, and the load. Two samples, a check and two routes, before it and after.
    count = 1 + 2 * (2 + 1 + 2) + local.summary("@local")["warm_up"]["num_prompts"] + 8
    assert [request["top_k"] for request in local.requests()] == [5] * count
    assert served.row("@local")[1:4] == ["llm", local.link("current"), "serving"]
    assert "answered  Paris word word" in served.stdout
    assert "inferfleet stop fleet.yaml" in served.stdout
    summary, replica = local.summary("@local"), local.results("@local") / "replica-0"
    assert (summary["completed"], summary["total_output_tokens"]) == (8, 32)
    assert len(json_lines(replica / "requests.jsonl")) == 8
    assert "key is ***" in (replica / "engine.log").read_text()
    assert "key is ***" in (local.home / "supervisord/0/engine.log").read_text()
    assert local.record()["outcome"] == "succeeded"

    requests = local.requests()
    assert local.serve().row("@local") == served.row("@local")
    assert (local.starts(), local.requests()) == ([start], requests)
    assert "Paris" in json.loads(local.shell(served.curl_line))["choices"][0]["text"]

    del local.env["LLM_KEY"]
    (local.folder / "alias").symlink_to(local.root.parent)
    local.env["XDG_DATA_HOME"] = str(local.folder / "alias")
    local.inferfleet("remove", "-y")
    assert list(local.root.parent.iterdir()) == []
    assert local.processes() == []


def test_the_engine_comes_back_by_itself_and_an_orphan_is_replaced(local):
    local.write(replicas=1)
    local.serve()

    os.kill(local.starts()[0]["pid"], signal.SIGKILL)
    wait_until(lambda: len(local.starts()) == 2)

    os.kill(int((local.home / "supervisord/0/supervisord.pid").read_text()), signal.SIGKILL)
    assert "it is not running" in local.serve().output
    assert local.starts()[1]["pid"] not in local.processes()
    assert local.starts()[2]["pid"] in local.processes()


@pytest.mark.quick
def test_an_engine_that_dies_under_load_is_reported_as_dead(local):
    local.write(args={"exit-at-request": 8})

    failed = local.serve(status=1)

    assert "the engine exited (exit status 3)" in failed.output
    assert "fatal: out of memory" in failed.output


def test_an_engine_that_exits_with_0_at_start_fails_the_run(local):
    # With a secret, its last words have to pass the filter.
    local.env["LLM_KEY"] = "sesame-1234"
    local.write(args={"exit-at-start": 0}, rollout=None, api_key={"env": "LLM_KEY"})

    failed = local.serve(status=1)

    assert "the engine exited (exit status 0)" in failed.output
    assert "error: no card has enough free memory" in failed.output
    assert "not UTF-8: \ufffd" in (local.results("@local") / "replica-0/engine.log").read_text()
    assert local.processes() == []
