"""The watchdog on real hosts: with a gateway, through reboots, and on a failed card."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.lab import observe
from tests.support import accelerated, clients, hangs
from tests.support.clients import Clients
from tests.support.lab import wait_until
from tests.support.pool import GATEWAY_PORT

pytestmark = pytest.mark.lab

TIMEOUT = 2
RECOVERY = ["hung", "restarted", "passed"]


def signal_engine(host, name):
    host.run(f"pkill -{name} -f '[e]ngine.py'")


def test_no_client_meets_a_replica_that_is_hung_or_has_yet_to_pass(hosts, fleet_of):
    host, other, door = hosts[0], hosts[1], (hosts[2].address, GATEWAY_PORT)
    controller, root = fleet_of(hosts[:2]), host.path("/opt/inferfleet")
    home, expected = root / "services/llm", []

    def write(watchdog):
        gateway = {"host": door[0], "port": door[1]}
        args = {"load-seconds": 1, "per-token": 0.01}
        controller.write(gateway=gateway, args=args, watchdog=watchdog)

    def assert_comes_back(*events):
        """Its first requests are the warm-up and the check, and no client's request fails."""
        seen = len(observe.requests(host))
        with Clients(*door, count=2) as users:
            expected.extend(events)
            hangs.await_deeds(root, expected)
            wait_until(lambda: users.served[host.name])
        prompts = [body.get("prompt") for body in observe.requests(host)[seen:]]
        first_user = prompts.index(clients.PROMPT)
        assert "The capital of France is" in prompts[observe.WARM_UP : first_user]
        assert set(prompts[first_user:]) == {clients.PROMPT}
        assert users.failures == []

    write(False)
    controller.serve()
    assert not host.run("pgrep -f '[w]atchdog'", check=False)
    write(TIMEOUT)
    assert "its watchdog has other settings" in controller.inferfleet("status", status=3).stdout
    assert "cannot reach port" not in controller.serve().output
    assert [len(observe.starts(one)) for one in (host, other)] == [1, 1]

    signal_engine(host, "USR1")
    wait_until(lambda: "restarted" in hangs.deeds(root))
    assert_comes_back(*RECOVERY)

    # The second restart of a streak has to wait, and meanwhile the health route answers.
    signal_engine(host, "USR1")
    wait_until(lambda: hangs.verdict(home)["verdict"] == "hung")
    judged = time.monotonic()
    for _ in range(10):
        with closing(HTTPConnection(*door, timeout=5)) as connection:
            assert clients.stream(connection) == other.name
    status = controller.inferfleet("status", status=1)
    assert status.row(host.address)[3] == "hung"
    assert status.row(door[0])[3:] == ["degraded", "1/2"]
    assert_comes_back(*RECOVERY)
    assert time.monotonic() - judged > 10

    signal_engine(host, "KILL")
    time.sleep(1)
    assert_comes_back("exited", "passed")

    host.reboot()
    assert_comes_back("rebooted", "passed")
    assert hangs.deeds(other.path("/opt/inferfleet")) == []

    chain = "{ type filter hook input priority 0; tcp dport 19481 reject; }"
    host.run(f"nft add table inet site; nft 'add chain inet site c {chain}'")
    with (controller.folder / "fleet.yaml").open("a") as file:
        file.write("monitoring: {port: 19481}\n")
    warned = controller.serve().output
    host.run("nft delete table inet site")
    assert f"cannot reach port 19481 of {host.address}, so" in warned
    controller.inferfleet("remove", "-y")
    assert observe.traces(host) == ""


@pytest.mark.parametrize("starter", ["cron", "systemd"])
def test_a_host_without_root_comes_back_after_a_reboot(hosts, spend, starter):
    host, controller = hosts[0], spend(hosts[:1])
    controller.group["ssh"]["user"] = "guest"
    root, own = host.path("/home/guest/.local/share/inferfleet"), "0 0 1 1 * echo 100\\% mine"
    if starter == "cron":
        host.run(f"systemctl enable --now cron; echo '{own}' | crontab -u guest -")
    else:
        # The image has no pam_systemd, which would set this.
        drop_in = host.path("/etc/systemd/system/user@.service.d/lab.conf")
        drop_in.parent.mkdir()
        drop_in.write_text("[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%i\n")
        host.run("loginctl enable-linger guest")
    controller.write(watchdog=TIMEOUT)
    assert "after a reboot" not in controller.serve().output

    host.reboot()

    hangs.await_deeds(root, ["rebooted", "passed"])
    signal_engine(host, "STOP")
    hangs.await_deeds(root, ["rebooted", "passed", *RECOVERY])
    first, *later = (
        start["env"]["PATH"] for start in hangs.json_lines(root / "services/llm/work/0/starts.log")
    )
    assert later == [first] * 2

    controller.pyinfra("stop", "-y")
    assert host.run("crontab -u guest -l", check=False) == (own if starter == "cron" else "")
    assert not [*host.path("/home/guest").glob(".config/systemd/user/*")]
    assert not host.run("pgrep -f '[i]nferfleet'", check=False)


def test_it_gives_up_on_a_failed_card_until_that_is_healthy_again(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    root, facts = host.path("/opt/inferfleet"), host.path("/etc/standin.json")
    accelerated.dress(host, "nvidia", cards=2)
    controller.group["accelerator"] = "nvidia"
    controller.write(replicas=2, watchdog=TIMEOUT)
    try:
        controller.serve()
        healthy = facts.read_text()

        facts.write_text(json.dumps(json.loads(healthy) | {"failed": [1]}))
        host.run(f"kill -USR1 {observe.starts(host, replica=1)[0]['pid']}")

        hangs.await_deeds(root, ["hung", "given up"])
        report = controller.inferfleet("status", "--json", status=1).json
        assert [row["state"] for row in report["replicas"]] == ["serving", "given up"]
        detail = "card 1 has run out of spare memory rows. Replace it."
        assert report["replicas"][1]["watchdog"]["detail"] == detail
        assert len(host.run("pgrep -f '[e]ngine.py'").split()) == 1
        (cards,) = root.glob("services/llm/incidents/*/cards.txt")
        assert "1, 0, Disabled, No, Yes" in cards.read_text()

        facts.write_text(healthy)
        hangs.await_deeds(root, ["hung", "given up", "restarted", "passed"])
        controller.inferfleet("status")
    finally:
        accelerated.undress(host)
