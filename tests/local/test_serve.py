"""The playbooks on this machine, under supervisord, with the scripted engine."""

import json
import os
import signal
import socket

from tests.support.controller import free_port, json_lines
from tests.support.lab import wait_until

AWKWARD = 'it\'s "$HOME" `id` 100% {{ x }} \\n ;é🦙\nsecond line'


def test_serve_proves_once_and_remove_leaves_nothing(local):
    local.env.update(LLM_KEY="sesame-1234", UNRELATED="from the operator's shell")
    local.write(
        args={"note": AWKWARD, "leak": True, "worker": True, "load-seconds": 0.3},
        env={"TEXT": AWKWARD},
        api_key={"env": "LLM_KEY"},
        request={"top_k": 5},
    )
    assert "will start and prove" in local.pyinfra("serve", "--dry").output
    assert not local.root.exists()

    served = local.inferfleet("serve", "-y")

    (start,) = local.starts()
    assert (start["argv"][-5], start["env"]["TEXT"]) == (AWKWARD, AWKWARD)
    assert "UNRELATED" not in start["env"]
    # One for readiness, one check, two rounds of warm-up, then the benchmark.
    assert [request["top_k"] for request in local.requests()] == [5] * (1 + 1 + 2 * 2 + 8)
    assert served.row("@local")[1:4] == ["llm", local.link("current"), "serving"]
    assert "answered  Paris word word" in served.stdout
    assert "inferfleet stop fleet.yaml" in served.stdout
    summary, replica = local.summary("@local"), local.results("@local") / "replica-0"
    assert (summary["completed"], summary["total_output_tokens"]) == (8, 32)
    assert len(json_lines(replica / "requests.jsonl")) == 8
    assert "key is ***" in (replica / "engine.log").read_text()
    assert local.record()["outcome"] == "succeeded"

    requests = local.requests()
    assert local.serve().row("@local") == served.row("@local")
    assert (local.starts(), local.requests()) == ([start], requests)
    assert "Paris" in json.loads(local.shell(served.curl_line))["choices"][0]["text"]

    del local.env["LLM_KEY"]
    local.inferfleet("remove", "-y")
    assert list(local.root.parent.iterdir()) == []
    assert local.processes() == []


def test_new_checks_need_no_restart_but_a_new_secret_does(local):
    local.env["LLM_KEY"] = "first"
    local.write(api_key={"env": "LLM_KEY"})
    local.serve()
    release = local.link("current")

    local.write(api_key={"env": "LLM_KEY"}, checks=[{"prompt": "And Italy?", "contains": "Rome"}])
    failed = local.serve(status=1)
    assert 'should contain "Rome", but is "Paris word word"' in failed.output
    assert len(local.starts()) == 1
    assert local.inferfleet("status", status=1).row("@local")[3] == "unproven"

    local.env["LLM_KEY"] = "second"
    local.write(api_key={"env": "LLM_KEY"})
    local.serve()
    assert [start["env"]["API_KEY"] for start in local.starts()] == ["first", "second"]
    assert (local.link("current"), local.link("previous")) == (release, None)


def test_a_release_that_never_worked_does_not_become_previous(local):
    local.write()
    local.serve()
    good = local.link("current")

    local.write(args={"exit-at-start": 0}, rollout=None)
    failed = local.serve(status=1)
    assert "the engine exited (exit status 0)" in failed.output
    assert "error: no card has enough free memory" in failed.output
    assert f"To go back to {good}" in failed.output
    assert "not UTF-8: \ufffd" in (local.results("@local") / "replica-0/engine.log").read_text()
    assert local.processes() == []

    local.write(args={"note": "fixed"})
    local.serve()
    assert local.link("previous") == good


def test_the_engine_comes_back_by_itself_and_an_orphan_is_replaced(local):
    local.write(replicas=1)
    local.serve()

    os.kill(local.starts()[0]["pid"], signal.SIGKILL)
    wait_until(lambda: len(local.starts()) == 2)

    os.kill(int((local.home / "supervisord/0/supervisord.pid").read_text()), signal.SIGKILL)
    assert "it is not running" in local.serve().output
    assert local.starts()[1]["pid"] not in local.processes()
    assert local.starts()[2]["pid"] in local.processes()


def test_a_taken_port_is_refused_while_the_old_server_still_runs(local):
    local.write()
    local.serve()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        local.write(port=port)
        refused = local.serve(status=1)

    assert f"services.llm.port: port {port} is in use" in refused.output
    assert local.starts()[0]["pid"] in local.processes()


def test_failed_requests_fail_the_run_and_are_brought_home(local):
    local.write(args={"fail-from-request": 12})

    failed = local.serve(status=1)

    assert "3 of 8 benchmark requests failed: the cache is full" in failed.output
    assert (local.summary("@local")["failed"], local.summary("@local")["state"]) == (3, "failed")
    records = json_lines(local.results("@local") / "replica-0/requests.jsonl")
    assert [record["error"] for record in records].count("the cache is full") == 3


def test_an_engine_that_dies_under_load_is_reported_as_dead(local):
    local.write(args={"exit-at-request": 8})

    failed = local.serve(status=1)

    assert "the engine exited (exit status 3)" in failed.output
    assert "fatal: out of memory" in failed.output


def test_remove_takes_a_renamed_service_but_not_another_fleets(local):
    local.write_services(old=local.service(port=free_port()))
    local.serve()
    local.env["FLEET"] = "other.yaml"
    local.write()
    local.serve()

    local.env["FLEET"] = "fleet.yaml"
    local.write_services(new=local.service(port=free_port()))
    removed = local.pyinfra("remove", "-y")

    assert "Leaving llm, which is from other.yaml" in removed.output
    assert [path.name for path in (local.root / "services").iterdir()] == ["llm"]
    assert local.starts()[0]["pid"] in local.processes()
