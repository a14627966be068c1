"""The watchdog under supervisord, with real processes and sockets."""

import fcntl
import json
import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from tests.support import hangs
from tests.support.controller import free_port, json_lines
from tests.support.lab import wait_until

TIMEOUT = 2
RECOVERY = ["hung", "restarted", "passed"]


def hang(local, service="llm", replica=0):
    start = json_lines(local.root / f"services/{service}/work/{replica}/starts.log")[-1]
    os.kill(start["pid"], signal.SIGUSR1)


def test_a_full_queue_or_a_long_prompt_is_no_hang_and_a_hang_under_that_load_is_one(local):
    # Each keeps the watchdog's own request waiting for three times the timeout.
    loads = {
        "streams": ({"per-token": 0.2}, 4, {"prompt": "Hi", "tokens": 12, "stream": True}),
        "whole": ({"per-token": 0.2}, 10, {"prompt": "Hi", "tokens": 6}),
        "prompt": ({"per-word": 0.01, "metrics": True}, 1, {"prompt": "a " * 900, "tokens": 1}),
    }
    ports = {name: free_port() for name in loads}
    workload = {"input_tokens": 4, "output_tokens": 2, "concurrency": 1, "requests": 1}
    usual = {"watchdog": TIMEOUT, "workload": workload, "checks": None}
    local.write_services(
        **{
            name: local.service(port=ports[name], args=args | {"slots": 1}, **usual)
            for name, (args, _, _) in loads.items()
        }
    )
    local.serve()

    def send_all(pool):
        return [
            pool.submit(hangs.complete, ports[name], patience=60, **request)
            for name, (_, count, request) in loads.items()
            for _ in range(count)
        ]

    with ThreadPoolExecutor(20) as pool:
        assert all(reply.result() for reply in send_all(pool))
        assert [hangs.deeds(local.root, name) for name in loads] == [[]] * 3
        assert all(json_lines(local.root / f"services/{n}/work/0/tokens.log") for n in loads)

        send_all(pool)
        for name in loads:
            hang(local, name)
        for name in loads:
            hangs.await_deeds(local.root, RECOVERY, service=name)


def test_on_the_cpu_a_silent_step_gets_ten_timeouts_while_it_computes(local):
    local.write(watchdog=1, args={"spins": 3600, "slots": 1})
    local.serve()

    with ThreadPoolExecutor() as pool:
        began = time.monotonic()
        pool.submit(hangs.complete, local.port, "a long prompt " * 10, 1, patience=120)
        hangs.await_deeds(local.root, RECOVERY)

    assert time.monotonic() - began > 10


def test_it_waits_for_a_deploy_to_end_and_restarts_only_the_replica_that_hangs(local):
    local.env["KEY"] = "open-sesame"
    local.write(
        watchdog=TIMEOUT, replicas=2, api_key={"env": "KEY"}, args={"leak": True, "worker": True}
    )
    local.serve()
    asked = len(local.requests(0))

    with (local.root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(json.dumps({"run": "another", "operator": "ann"}), file=lock, flush=True)
        hang(local, replica=1)
        time.sleep(4 * TIMEOUT)
        assert hangs.deeds(local.root) == []
    hangs.await_deeds(local.root, RECOVERY)

    assert [len(local.starts(replica)) for replica in (0, 1)] == [1, 2]
    assert len(local.requests(0)) == asked
    assert local.starts(1)[0]["worker"] not in local.processes()
    status = local.inferfleet("status").stdout
    assert "llm, replica 1: the watchdog has restarted it 1 time" in status
    assert "replica 1: no progress for 2 s. See " in local.inferfleet("history").stdout
    local.pyinfra("collect", "-y")
    (incident,) = (local.results("@local") / "incidents").iterdir()
    assert f"process {local.starts(1)[0]['pid']}: python" in (incident / "stacks.txt").read_text()
    log = (incident / "engine.log").read_text()
    assert "key is " in log
    assert "open-sesame" not in log

    local.pyinfra("stop", "-y")
    assert local.processes() == []


def test_a_start_that_a_damaged_cache_breaks_is_tried_without_it(local):
    local.write(args={"compiles": 0, "load-seconds": 0.1}, watchdog=1)
    local.serve()
    (graph,) = local.root.glob("caches/*/inductor/fxgraph/model")

    graph.write_text("")
    os.kill(local.starts()[-1]["pid"], signal.SIGKILL)

    wait_until(lambda: hangs.deeds(local.root)[-1:] == ["passed"])
    assert hangs.deeds(local.root) == ["exited", "cache dropped", "passed"]
    assert [path.name for path in (local.root / "caches").iterdir()] == [graph.parents[2].name]


def test_a_replica_that_answers_wrongly_after_a_crash_is_held_and_serve_replaces_it(local):
    # The program reads its answer from a file that is no part of its release.
    answer = local.folder / "answer"
    answer.write_text("Paris")
    script = f'exec python3 engine.py --port "$0" --answer "$(cat {answer})"'
    local.write(command=["sh", "-c", script, "{port}"])
    local.serve()

    answer.write_text("Rome")
    os.kill(local.starts()[-1]["pid"], signal.SIGKILL)

    # The second restart has to wait.
    hangs.await_deeds(local.root, ["exited", "failed", "restarted", "failed"])
    (row,) = local.inferfleet("status", "--json", status=1).json["replicas"]
    assert (row["state"], row["watchdog"]["verdict"]) == ("failing", "failing")
    assert "Rome" in row["watchdog"]["detail"]
    assert row["host_throughput"] is None
    answer.write_text("Paris")
    assert "(it is failing)" in local.serve().output
    assert hangs.verdict(local.home)["verdict"] == "ok"


def test_the_live_table_follows_the_load_and_a_hang(local):
    port = free_port()
    local.write(args={"metrics": True, "per-token": 0.02}, watchdog=TIMEOUT)
    with (local.folder / "fleet.yaml").open("a") as file:
        file.write(f"monitoring: {{port: {port}}}\n")
    local.serve()

    def rows():
        cells = map(str.split, watching.stdout)
        return (row for row in cells if row[:1] == ["@local"])

    watching = local.start(local.playbook_argv("status", "-y", "--data=watch=true"))
    with ThreadPoolExecutor() as pool:
        pool.submit(hangs.complete, local.port, "Hi", 5000, 60, stream=True)
        busy = next(row for row in rows() if row[-1] not in ("-", "0"))
        assert (busy[3], busy[-2]) == ("serving", "0")
        assert int(busy[-3]) >= 1
        hang(local)
    after = next(row for row in rows() if row[3] == "serving" and row[7] != "0")
    watching.send_signal(signal.SIGINT)

    assert after[6:8] == ["1", "1"]
    assert "Interrupted" not in local.finish(watching, status=130).output
    page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert 'inferfleet_watchdog_hangs_total{service="llm",replica="0"} 1\n' in page


def test_a_release_that_has_failed_new_checks_is_still_watched(local):
    local.write(watchdog=TIMEOUT)
    local.serve()
    local.write(watchdog=TIMEOUT, checks={"prompt": "The capital of Italy is", "contains": "Rome"})
    assert local.serve(status=1).row("@local")[3] != "serving"

    hang(local)

    hangs.await_deeds(local.root, RECOVERY)
