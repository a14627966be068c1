"""status, history and logs, and the gates that need a host but no fleet."""

import re
import signal
import time
from contextlib import contextmanager

import pytest

from tests.lab import observe
from tests.support.clients import Clients
from tests.support.controller import BIN
from tests.support.lab import wait_until
from tests.support.pool import PER_TOKEN, WORKLOAD

pytestmark = pytest.mark.lab


@contextmanager
def restart_held_back(host, unit):
    folder = f"/run/systemd/system/{unit}.d"
    write = f"printf '[Service]\\nRestartSec=1h\\n' >{folder}/held.conf"
    host.run(f"mkdir {folder} && {write} && systemctl daemon-reload")
    try:
        yield
    finally:
        host.run(f"rm -r {folder} && systemctl daemon-reload")


def test_status_asks_each_replica_and_finds_the_drift_that_serve_repairs(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])
    controller.env["LLM_KEY"] = "leaked-on-purpose"

    def write(**args):
        controller.write(replicas=2, api_key={"env": "LLM_KEY"}, args={"leak": True, **args})

    def rows(status):
        return controller.inferfleet("status", "--json", status=status).json["replicas"]

    write(note="one")
    began = time.monotonic()
    controller.serve()
    with restart_held_back(host, "inferfleet-llm@1.service"):
        host.run("systemctl kill inferfleet-llm@1")
        assert [row["state"] for row in rows(1)] == ["serving", "down"]
    wait_until(lambda: host.run(f"curl -s 127.0.0.1:{controller.port + 1}", check=False))

    first, second = rows(0)
    assert (first["answer"], first["restarts"], second["restarts"]) == ("Paris word word", 0, 1)
    assert time.monotonic() - began > first["uptime_seconds"] > second["uptime_seconds"] + 4
    assert (first["release"], first["drift"]) == (observe.link(host, "current"), [])

    host.run(f"sed -i 's/--note one/--note mine/' {observe.SERVICE}/current/launch-0.sh")
    write(note="two", answer="Paris")
    controller.env["LLM_KEY"] = "opened"
    assert [one["kind"] for one in rows(3)[0]["drift"]] == ["files", "release"]
    planned = controller.pyinfra("serve", "--dry").output
    assert "  - --note mine\n" in planned
    assert "  + --note two\n  + --answer Paris\n  ~ secret API_KEY\n" in planned
    assert "opened" not in planned

    controller.serve()
    del controller.env["LLM_KEY"]
    assert controller.pyinfra("status", "-y").row(host.address)[-3:] == ["Paris", "word", "word"]

    entries = controller.inferfleet("history", "--json").json
    events = [entry for entry in entries if entry["operator"] != "watchdog"]
    assert [event["event"] for event in events] == ["started", "passed"] * 2
    assert {event["operator"] for event in events} == {controller.record()["operator"]}

    following = controller.start([BIN / "inferfleet", "logs"])
    shown = [following.stdout.readline() for _ in range(8)]
    assert f"{host.address} llm@1 | key is ***\n" in shown
    host.run("systemctl restart inferfleet-llm@1")
    next(line for line in following.stdout if line.endswith("llm@1 | scripted engine starting\n"))
    following.send_signal(signal.SIGINT)
    controller.finish(following, status=130)

    controller.inferfleet("rollback", "-y")
    assert observe.starts(host)[-1]["env"]["API_KEY"] == "opened"


def test_a_measurement_under_other_traffic_is_flagged_and_is_no_baseline(hosts, fleet_of):
    host, controller = hosts[0], fleet_of(hosts[:1])

    def serve(status=0, workload=(), **args):
        args = {"per-token": PER_TOKEN, **args}
        controller.write(bind="0.0.0.0", args=args, workload=WORKLOAD | dict(workload))
        return controller.serve(status=status)

    with Clients(host.address, controller.port, count=2):
        disturbed = serve(note="first")
    assert "measured under other traffic" in disturbed.output
    assert controller.summary(host.address)["other_traffic"] is True

    # So the old release is measured anew before it is stopped.
    slower = serve(status=1, note="second", slower=3)
    assert slower.output.index("tokens/s now") < slower.output.index("measuring again")
    summary = controller.summary(host.address)
    assert (summary["gate"], summary["other_traffic"]) == ("slowdown", False)
    assert len(summary["earlier_throughputs"]) >= 2

    late = serve(status=1, note="third", workload={"limits": {"tpot_ms": 10, "ttft_ms": 5000}})
    best = float(re.search(r"p99 time per output token was ([\d.]+) ms", late.output)[1])
    summary = controller.summary(host.address)
    assert 10 < best <= round(summary["p99_tpot_ms"], 1)
    assert summary["gate"] == "latency"
