"""Failed gates under supervisord: its logs, its processes, and going back."""

LONG = {"input_tokens": 32, "output_tokens": 16, "concurrency": 4}
QUICK = {"ready_timeout": 60, "max_slowdown": None}


def fails_at(gate, local, **settings):
    local.write(workload=LONG, rollout=QUICK, **settings)
    output = local.serve(status=1).output
    assert f'stopped at gate "{gate}"' in output
    return output


def test_the_replica_that_fails_is_named_with_its_own_log(local):
    second = local.port + 1

    output = fails_at(
        "requests", local, replicas=2, args={"fail-from-request": 9, "only-at": second}
    )

    assert "llm: replica 1: " in output
    assert f"has failed on port {second}" in output


def test_a_server_that_ignores_its_key_is_stopped_if_the_network_can_reach_it(local):
    local.env["KEY"] = "sesame"
    settings = {"api_key": {"env": "KEY"}, "args": {"open": True}}

    output = fails_at("api_key", local, bind="0.0.0.0", **settings)

    assert "answers a request without the api_key, and listens on 0.0.0.0" in output
    assert local.processes() == []


def test_rollback_fails_if_the_earlier_release_now_lets_anyone_in(local):
    local.env["KEY"] = "sesame"
    script = 'exec python3 engine.py --port "$0" $(cat flags || true)'
    settings = {"api_key": {"env": "KEY"}, "bind": "0.0.0.0", "rollout": QUICK}
    local.write(command=["sh", "-c", script, "{port}"], **settings)
    local.serve()
    local.write(**settings)
    local.serve()
    guarded = local.link("current")
    (local.home / "work/0/flags").write_text("--open")

    failed = local.pyinfra("rollback", "-y", status=1)

    assert 'stopped at gate "api_key"' in failed.output
    assert local.link("current") == guarded
