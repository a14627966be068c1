"""A real wrapper, and each replica's own variables, on this machine."""

import os


def test_a_wrapper_runs_each_replica_and_one_that_is_missing_stops_nothing(local):
    # It stays the engine's parent, as a profiler does.
    wrapper = ["sh", "-c", 'PINNED="$0" "$@"; exit', "it's $(id) {replica}"]
    bench = {"command": ["sh", "-c", "echo $WHO"]}
    settings = {"env": {"WHO": "{host}/{replica}"}, "replicas": 2, "bench": bench}
    local.write(wrapper=wrapper, **settings)
    local.serve()
    (start,) = local.starts(1)
    assert (start["env"]["WHO"], start["env"]["PINNED"]) == ("@local/1", "it's $(id) 1")
    local.pyinfra("bench", "-y")
    assert (local.results("@local") / "replica-1/command.log").read_text() == "@local/1\n"

    local.write(wrapper=["no-such-numactl"], **settings)
    refused = local.serve(status=1).output

    assert "services.llm.wrapper[0]: the host has no program no-such-numactl" in refused
    assert local.starts(1) == [start]
    assert os.path.exists(f"/proc/{start['pid']}")
    local.pyinfra("stop", "-y")
    assert not local.processes()
