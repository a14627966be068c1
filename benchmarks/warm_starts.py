"""Updates two hosts to an engine that compiles, with the canary's cache and without.

Run it as root from the project's folder: python -m benchmarks.warm_starts torch, or vllm. It needs
the lab, and the vLLM of `make test-vllm`. The figure is how long the second host is out of service.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.false_alarms import service_of
from tests.support import lab, vllm_build
from tests.support.controller import MODEL, PROJECT, Controller
from tests.support.pool import GATEWAY_PORT

Service = dict[str, Any]

TARGET = 0.5
# The first two are done while the old release serves.
PHASES = (
    *("fetch the compile cache", "read the weights ahead", "drain", "switch", "wait until ready"),
    *("check answers", "warm up", "benchmark"),
)


def vllm(controller: Controller) -> tuple[Service, Service]:
    old = service_of("vllm") | {"runtime": {"path": vllm_build.ON_HOSTS}}
    # On the CPU, vLLM 0.30 cannot load what it has compiled ahead of time, and compiles again.
    env = {"VLLM_USE_AOT_COMPILE": 0}
    return old, old | {"args": old["args"] | {"enforce-eager": None}, "env": env}


def torch(controller: Controller) -> tuple[Service, Service]:
    server = {"model": MODEL, "files": [str(PROJECT / "tests/support/compiled_engine.py")]}
    server["command"] = ["python", "compiled_engine.py", "{model}", "{bind}", "{port}"]
    return controller.service(), controller.service(**server, runtime={"path": vllm_build.ON_HOSTS})


# Each gives a service that compiles nothing, so that every cache is empty, and then one that does.
ENGINES = {"torch": torch, "vllm": vllm}


def update(
    hosts: Sequence[lab.LabHost], folder: Path, engine: str, shares: bool
) -> dict[str, float]:
    *serving, gateway = hosts
    ssh = {"user": "ops", "key": str(lab.KEY), "known_hosts": "known_hosts"}
    controller = Controller(folder, [host.address for host in serving], ssh)
    controller.env["KEY"] = "open-sesame"
    rollout = {"max_slowdown": None, "share_caches": shares, "drops_routes": ["chat"]}
    usual = {"gateway": {"host": gateway.address, "port": GATEWAY_PORT}, "rollout": rollout}
    for service in ENGINES[engine](controller):
        controller.write_services(llm=service | usual)
        controller.serve()
    canary, later = (controller.record()["hosts"][host.address] for host in serving)
    controller.pyinfra("remove", "-y")
    return {
        **{phase: later["seconds"].get(phase, 0) for phase in PHASES},
        "out of service": later["services"]["llm"]["out_of_service"]["until_proved"],
        "the canary, likewise": canary["services"]["llm"]["out_of_service"]["until_proved"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    engine = parser.parse_args().engine
    if obstacle := lab.obstacle():
        raise SystemExit(obstacle)
    os.environ["LAB_PACKAGES"] = "g++,openssl,python3-dev"
    seconds = []
    with lab.running(3) as hosts:
        for host in hosts[:2]:
            vllm_build.copy_to(host)
        for shares in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                seconds.append(update(hosts, Path(folder), engine, shares))
    alone, shared = seconds
    print(f"{'seconds':26}{'alone':>8}{'shared':>8}")
    for name in alone:
        print(f"{name:26}{alone[name]:8.1f}{shared[name]:8.1f}")
    ratio = shared["out of service"] / alone["out of service"]
    print(f"ratio {ratio:.2f}")
    if ratio > TARGET:
        raise SystemExit(f"the target is at most {TARGET}")


if __name__ == "__main__":
    main()
