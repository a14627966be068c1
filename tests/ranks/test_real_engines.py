"""Real vLLM and real SGLang, each replica over two lab hosts, through the real playbooks."""

import json
import re
import time
import urllib.request

import pytest

from tests.lab import observe
from tests.support import hangs, lab, sglang_build, vllm_build
from tests.support.lab import wait_until

pytestmark = pytest.mark.lab

PATIENCE, GATEWAY_PORT, KEY = 900, 8080, "open-sesame"
LOST = "lost a rank"
COMMON = {
    "group": "pool",
    "hosts_per_replica": 2,
    "served_name": "smol",
    "workload": {"input_tokens": 16, "output_tokens": 4, "concurrency": 2, "requests": 6},
    "checks": [{"prompt": "The capital of France is", "contains": "Paris"}],
    "rollout": {"ready_timeout": PATIENCE},
}
VLLM = COMMON | {
    "engine": "vllm",
    "runtime": {"path": vllm_build.ON_HOSTS},
    "model": sglang_build.MODEL,
    "args": {
        "dtype": "float32",
        "max-model-len": 1024,
        "max-num-seqs": 8,
        "max-num-batched-tokens": 64,
        "kv-cache-memory-bytes": "256M",
        "compilation-config": {"mode": 1, "backend": "eager"},
    },
    "env": {"TORCHDYNAMO_DISABLE": 1, "OMP_NUM_THREADS": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}
SGLANG = COMMON | {
    "engine": "sglang",
    "runtime": {"path": sglang_build.ON_HOSTS},
    "model": "./untied",
    "port": 8100,
    "args": sglang_build.ARGS,
    "env": sglang_build.ENV,
    "api_key": {"env": "LLM_KEY"},
}


def run(controller, playbook, *options):
    process = controller.start(controller.playbook_argv(playbook, "-y", *options))
    return controller.finish(process, timeout=2 * PATIENCE)


def capital_of_japan(address, port):
    body = {"model": "smol", "prompt": "The capital of Japan is", "max_tokens": 4, "temperature": 0}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    url = f"http://{address}:{port}/v1/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as reply:
        return json.load(reply)["choices"][0]["text"]


def listening(host):
    rows = map(str.split, host.run("cat /proc/net/tcp /proc/net/tcp6").splitlines())
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"} - {22, 19480}


def test_both_engines_serve_over_two_hosts_from_one_fleet_file(hosts, spend):
    head, worker, visitor = hosts
    controller = spend([head, worker])
    controller.env["LLM_KEY"] = KEY
    controller.group["network"] = f"{lab.NETWORK}.0/24"
    sglang_build.write_untied_model(controller.folder / "untied")
    for host in (head, worker):
        vllm_build.copy_to(host)
        sglang_build.copy_to(host)
    exposed = {"bind": "0.0.0.0"}
    controller.write_services(vllm=VLLM | exposed, sglang=SGLANG | exposed)

    print(run(controller, "serve").stdout)

    for name, port in (("vllm", 8000), ("sglang", 8100)):
        assert "Tokyo" in capital_of_japan(head.address, port)
        summary = json.loads(
            (controller.runs()[-1] / head.address / name / "summary.json").read_text()
        )
        assert (summary["completed"], summary["total_output_tokens"]) == (6, 6 * 4)
    assert len(observe.reachable(worker, head, listening(head))) > 4
    assert sorted(observe.reachable(visitor, head, listening(head))) == [8000, 8100]
    assert observe.reachable(visitor, worker, listening(worker)) == []
    assert "start and verify" not in run(controller, "serve").output

    checked = run(controller, "check", "--data=all_reduce=true").output
    print(checked)
    assert len(re.findall(r"all-reduce over .*: [\d.]+ Gb/s", checked)) == 2


def test_a_replica_of_vllm_heals_as_a_unit_and_the_other_is_untouched(all_hosts, spend):
    head, worker, *others, gateway = all_hosts
    controller = spend(all_hosts)
    controller.group["hosts"].remove(gateway.address)
    for host in (head, worker, *others):
        vllm_build.copy_to(host)
    door = {"host": gateway.address, "port": GATEWAY_PORT}
    controller.write_services(llm=VLLM | {"gateway": door, "watchdog": 20})
    run(controller, "serve")
    pids = [observe.unit(host, "MainPID") for host in others]
    deeds = {head: 0, worker: 0}

    def assert_heals(fault, strike, at_head, at_worker):
        began = time.monotonic()
        strike()
        wait_until(lambda: hangs.deeds(head.path("/opt/inferfleet"))[deeds[head] :], PATIENCE)
        print(f"{fault}: found after {time.monotonic() - began:.0f} s")
        assert all("Tokyo" in capital_of_japan(gateway.address, GATEWAY_PORT) for _ in range(4))
        for host, cause in ((head, at_head), (worker, at_worker)):
            deeds[host] = hangs.await_healing(host, deeds[host], cause, PATIENCE)
        print(f"{fault}: in service after {time.monotonic() - began:.0f} s")
        body = '{"prompt": "The capital of Japan is", "max_tokens": 4, "temperature": 0}'
        ask = f"curl -sm 60 -H 'Content-Type: application/json' -d '{body}'"
        assert "Tokyo" in head.run(f"{ask} 127.0.0.1:8000/v1/completions")

    def kill(host):
        return lambda: host.run(f"systemctl kill --kill-whom=main --signal=KILL {observe.UNIT}")

    def freeze():
        worker.run(f"systemctl kill --signal=STOP {observe.UNIT}")

    assert_heals("killed worker", kill(worker), LOST, "exited")
    assert_heals("killed head", kill(head), "exited", LOST)
    assert_heals("rebooted worker", worker.crash, LOST, "rebooted")
    assert_heals("frozen worker", freeze, "hung", LOST)

    assert [observe.unit(host, "MainPID") for host in others] == pids
    assert [hangs.deeds(host.path("/opt/inferfleet")) for host in others] == [[], []]
