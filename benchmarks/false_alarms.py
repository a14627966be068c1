"""Rolls out an equal release twenty times on real engines, and counts the gates' false alarms.

Run it from the project's folder: python -m benchmarks.false_alarms llamacpp vllm.
"""

import argparse
import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from tests.support import vllm_build
from tests.support.controller import PROJECT, Controller

FLEETS = {"llamacpp": "local.yaml", "vllm": "vllm-cpu.yaml"}
# What the gates say when they pass a release with a doubt.
DOUBTS = ("under load its output", "cannot be compared", "without the api_key", "repeats itself")


def service_of(engine: str) -> dict[str, Any]:
    fleet = yaml.safe_load((PROJECT / "inventories" / FLEETS[engine]).read_text())
    # tests/soak/test_noise.py is about the speed gate.
    ours = {"group": "pool", "api_key": {"env": "KEY"}, "rollout": {"max_slowdown": None}}
    if engine == "vllm":
        ours["runtime"] = {"path": str(vllm_build.environment(vllm_build.SERVING))}
    else:
        ours["args"] = {"threads": 1}
    return {**fleet["services"]["smol"], **ours}


def under_load(controller: Controller) -> dict[str, Any]:
    home = Path(controller.env["XDG_DATA_HOME"], "inferfleet/services/llm")
    key = json.loads((home / "state.json").read_text())["proof"]
    return dict(json.loads((home / "proofs" / key / "proof.json").read_text())["under_load"])


def count_alarms(engine: str, rollouts: int) -> int:
    service, alarms, warnings, replies = service_of(engine), 0, 0, 0
    flaws = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(Path(folder), ["@local"])
        controller.env["KEY"] = "open-sesame"
        try:
            # The first is the install.
            for number in range(rollouts + 1):
                env = service.get("env", {}) | {"ROLLOUT": number}
                controller.write_services(llm=service | {"env": env, "port": controller.port})
                serving = controller.start(controller.playbook_argv("serve", "-y"))
                output = "".join(serving.communicate())
                if serving.returncode:
                    alarms += 1
                    print(output, flush=True)
                    continue
                warnings += any(warning in output for warning in DOUBTS)
                seen = under_load(controller)
                replies += seen["replies"]
                flaws += Counter(seen["flaws"])
                print(f"{engine} {number}: {seen['replies']} replies, {seen['flaws']}", flush=True)
        finally:
            controller.pyinfra("remove", "-y")
    print(f"{engine}: {alarms} failed and {warnings} warned. Of {replies} replies: {dict(flaws)}")
    return alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=FLEETS)
    parser.add_argument("--rollouts", type=int, default=20)
    options = parser.parse_args()
    with ThreadPoolExecutor() as pool:
        alarms = sum(pool.map(partial(count_alarms, rollouts=options.rollouts), options.engines))
    raise SystemExit(bool(alarms))


if __name__ == "__main__":
    main()
