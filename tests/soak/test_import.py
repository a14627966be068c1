"""`import --running` and `serve` take over real llama.cpp, with no edit between them."""

import pytest
import yaml

from tests.lab import observe
from tests.support import by_hand, lab
from tests.support.lab import wait_until
from tests.support.registry import layer, with_libraries

pytestmark = [pytest.mark.lab, pytest.mark.engine]


def test_servers_that_were_started_by_hand_are_taken_over_in_waves(hosts, spend, real_model):
    controller = spend(hosts := hosts[:2])
    by_hand.install_llamacpp(controller, hosts)
    # For its known hosts.
    controller.env["HOME"] = str(controller.folder)
    start = f"{by_hand.PROGRAM} -m model.gguf --port 8188 -t 1 -c 2048"
    for host in hosts:
        host.run(f"su ops -c 'cd /srv/llama; NOTE=mine setsid {start} >/dev/null 2>&1 &'")
    wait_until(lambda: all(observe.answers(host, 8188) for host in hosts))
    before = [observe.files(host) for host in hosts]
    login = ("--user", "ops", "--key", lab.KEY, "--hosts", ",".join(controller.group["hosts"]))

    printed = controller.inferfleet("import", "--running", *login).stdout

    print(printed)
    assert [observe.files(host) for host in hosts] == before
    (service,) = yaml.safe_load(printed)["services"].values()
    assert (service["runtime"], service["env"]["NOTE"]) == ({"path": "/srv/llama"}, "mine")
    (controller.folder / "imported.yaml").write_text(printed)
    served = controller.inferfleet("serve", "imported.yaml", "-y")
    assert f"Wave 2 of 2: {hosts[1].address}" in served.output
    for host in hosts:
        assert served.row(host.address)[3] == "serving"
        assert host.run("ps -C llama-server -o uid=").strip() == host.run("id -u inferfleet")
    assert (
        "No server was found"
        in controller.inferfleet("import", "--running", *login, status=1).output
    )

    # The way back, and what is said of hosts that differ and of a key.
    controller.inferfleet("remove", "imported.yaml", "-y")
    hosts[0].run(f"({service['rollout']['restores']}) >/dev/null 2>&1")
    hosts[1].run(f"systemd-run -u mine --working-directory=/srv/llama {start} --api-key sesame")
    wait_until(lambda: observe.answers(hosts[0], 8188))
    again = controller.inferfleet("import", "--running", *login)
    first, second = yaml.safe_load(again.stdout)["services"].values()
    assert first["rollout"] == service["rollout"]
    assert second["rollout"]["replaces"] == "systemctl stop mine.service"
    assert f"it differs from {hosts[0].address} in api_key, env.NOTE." in again.stderr
    assert "sesame" not in again.output


@pytest.mark.parametrize("tool", ["podman", "docker"])
def test_a_running_container_is_read(hosts, spend, tool):
    """Its vllm is a stand-in that only waits. The container and its engine are real."""
    host, controller = hosts[0], spend(hosts[:1])
    controller.env["HOME"] = str(controller.folder)
    (program := controller.folder / "vllm").write_text("import time; time.sleep(600)")
    files = with_libraries(root := lab.base_image(), ["/usr/bin/python3"])
    files |= {"/usr/lib/python3.11": root / "usr/lib/python3.11", "/usr/bin/vllm": program}
    host.path("/srv/image.tar").write_bytes(layer(files))
    host.run("systemctl start docker" if tool == "docker" else "true")
    host.run(f"{tool} import -c 'ENV OF_THE_IMAGE=1' /srv/image.tar localhost/vllm:v0.30.0")
    options = "--name mine --network host -v /srv:/models:ro -e NOTE=mine -e HF_TOKEN=sesame"
    start = "/usr/bin/python3 /usr/bin/vllm serve /models/m --port 8001"
    # The lab's cgroups cannot count processes.
    host.run(f"{tool} run -d --pids-limit -1 {options} localhost/vllm:v0.30.0 {start}")
    login = ("--user", "ops", "--key", lab.KEY, "--hosts", host.address)

    printed = controller.inferfleet("import", "--running", *login).stdout

    assert yaml.safe_load(printed)["services"]["llm"] == {
        **{"group": "pool", "engine": "vllm", "runtime": {"image": "localhost/vllm:v0.30.0"}},
        **{"model": "/srv/m", "served_name": "/models/m", "port": 8001, "bind": "0.0.0.0"},
        **{"defaults": False, "env": {"NOTE": "mine", "HF_TOKEN": {"env": "HF_TOKEN"}}},
        "rollout": {"replaces": f"{tool} stop mine", "restores": f"{tool} start mine"},
    }
