"""A replica of three hosts without root."""

import sys

from tests.support import hangs
from tests.support.pool import RANK_COMMAND

ROOT = "/home/guest/.local/share/inferfleet"


def test_three_ranks_heal_under_supervisord_and_pass_the_hardware_test(hosts, spend):
    controller = spend(hosts)
    controller.group["ssh"]["user"] = "guest"
    settings = {"command": RANK_COMMAND, "hosts_per_replica": 3, "watchdog": 2}
    settings["rollout"] = {"ready_timeout": 60, "max_slowdown": None}
    controller.write(**settings)
    assert "set open_internal_ports: true" in controller.serve(status=1).stderr
    controller.write(**settings, open_internal_ports=True)
    controller.serve()
    deeds, lost = [0, 0, 0], "lost a rank"

    for victim, signal, causes in (
        (2, "KILL", [lost, lost, "exited"]),
        (0, "KILL", ["exited", lost, lost]),
        (1, "STOP", ["hung", lost, lost]),
    ):
        hosts[victim].run(f"pkill -{signal} -f '[e]ngine.py'")
        for index, (host, cause) in enumerate(zip(hosts, causes, strict=True)):
            deeds[index] = hangs.await_healing(host, deeds[index], cause, root=ROOT)
        controller.inferfleet("status")

    acceptance = [sys.executable, "-m", "inferfleet.cli.acceptance", "fleet.yaml", "-y"]
    controller.finish(controller.start(acceptance))
    controller.pyinfra("stop", "-y")
    assert [len(hangs.deeds(host.path(ROOT))) for host in hosts] == deeds
