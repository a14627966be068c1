"""`import --running` and `serve` take over real llama.cpp, with no edit between them."""

import pytest
import yaml

from tests.lab import observe
from tests.support import by_hand, lab
from tests.support.lab import wait_until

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
