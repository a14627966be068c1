"""The main job, from bare Debian to llama.cpp and back."""

import json

import pytest

from tests.lab import observe
from tests.support.controller import MODEL, json_lines
from tests.support.lab import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.engine]


def test_three_bare_hosts_serve_a_real_model_and_are_left_bare(hosts, fleet_of, real_model):
    controller = fleet_of(hosts)
    controller.env["LLM_KEY"] = "key-for-the-lab"
    controller.write(
        engine="llamacpp",
        model=MODEL,
        command=None,
        files=None,
        api_key={"env": "LLM_KEY"},
        # The three hosts share this machine's cores.
        args={"threads": 1},
        workload={"input_tokens": 16, "output_tokens": 8, "concurrency": 2, "requests": 4},
        checks=[{"prompt": "The capital of France is", "contains": "Paris", "max_tokens": 4}],
        rollout=None,
    )
    bare = [observe.files(host) for host in hosts]

    served = controller.serve()

    for host in hosts:
        assert served.row(host.address)[3] == "serving"
        owner, program = host.run(f"ps -o uid=,comm= {observe.unit(host, 'MainPID')}").split()
        assert (owner, program) == (host.run("id -u inferfleet"), "llama-server")
        assert 0 < int(owner) < 1000
        summary = controller.summary(host.address)
        assert (summary["completed"], summary["failed"]) == (4, 0)
        assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (64, 32)
        replica = controller.results(host.address) / "replica-0"
        assert "model loaded" in (replica / "engine.log").read_text()
        assert len(json_lines(replica / "requests.jsonl")) == 4
    answer = json.loads(controller.shell(served.curl_line))
    assert answer["choices"][0]["text"].startswith(" Paris")

    first, second, _ = hosts
    health = f"curl -s http://127.0.0.1:{controller.port}/health"
    killed = observe.unit(first, "MainPID")
    first.run(f"kill -9 {killed}")
    second.reboot()
    for host in (first, second):
        wait_until(lambda host=host: '"ok"' in host.run(health, check=False))
    assert observe.unit(first, "MainPID") != killed

    pids = [observe.unit(host, "MainPID") for host in hosts]
    commands = [observe.ssh_commands(host) for host in hosts]
    controller.env["HF_HUB_OFFLINE"] = "1"
    controller.serve()
    assert [observe.unit(host, "MainPID") for host in hosts] == pids
    assert [observe.ssh_commands(host) - 1 for host in hosts] == commands

    controller.pyinfra("remove", "-y")
    for host, before in zip(hosts, bare, strict=True):
        assert observe.traces(host) == ""
        # useradd leaves its lock and backups of the account files.
        extra = observe.files(host).keys() - before.keys()
        assert {path for path in extra if not path.endswith(("-", ".pwd.lock"))} == set()


def test_a_conda_runtime_works_where_it_lands_and_python_3_9_can_be_the_hosts(
    hosts, fleet_of, real_model
):
    host, controller = hosts[0], fleet_of(hosts[:1])
    # pip's first line names its Python by a path that was written on the controller.
    script = 'pip --version && exec python3 engine.py --port "$0"'
    controller.write(
        runtime={"conda": ["python 3.9.*", "pip"]}, command=["sh", "-c", script, "{port}"]
    )
    controller.serve()
    log = (controller.results(host.address) / "replica-0/engine.log").read_text()
    assert "(python 3.9)" in log

    host.run(
        "cp -a /opt/inferfleet/runtimes/* /srv/old && ln -s /srv/old/bin/python3 /usr/local/bin"
    )
    try:
        controller.pyinfra("remove", "-y")
        for user in ("guest", "ops"):
            controller.group["ssh"]["user"] = user
            controller.write()
            controller.serve()
            assert controller.record()["hosts"][host.address]["machine"]["python"].startswith(
                "3.9."
            )
            controller.pyinfra("remove", "-y")
    finally:
        host.run("rm -rf /srv/old /usr/local/bin/python3")
