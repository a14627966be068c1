"""Rolls out an equal release twenty times on real engines, and counts the gates' false alarms.

Run it from the project's folder: python -m benchmarks.false_alarms llamacpp vllm.
"""

import argparse
import json
import random
import tempfile
import threading
import urllib.request
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from tests.support import vllm_build
from tests.support.controller import PROJECT, Controller
from tests.support.questions import write_questions

FLEETS = {"llamacpp": "local.yaml", "vllm": "vllm-cpu.yaml"}
# What the gates say when they pass a release with a doubt.
DOUBTS = (
    "under load its output",
    "cannot be compared",
    "without the api_key",
    "repeats itself",
    "noise could explain",
    "drift is skipped",
)
KEY = "open-sesame"


def service_of(engine: str, is_busy: bool = False) -> dict[str, Any]:
    fleet = yaml.safe_load((PROJECT / "inventories" / FLEETS[engine]).read_text())
    # tests/soak/test_noise.py is about the speed gate.
    ours = {
        "group": "pool",
        "api_key": {"env": "KEY"},
        "rollout": {"max_slowdown": None, "drain_timeout": 1},
    }
    if is_busy:
        ours["quality"] = {"questions": "questions.jsonl", "max_drift": 0.01}
        ours["workload"] = {"input_tokens": 16, "output_tokens": 8, "concurrency": 4, "requests": 4}
    if engine == "vllm":
        ours["runtime"] = {"path": str(vllm_build.environment(vllm_build.SERVING))}
    else:
        ours["args"] = {"threads": 1}
    return {**fleet["services"]["smol"], **ours}


@contextmanager
def a_client(port: int) -> Iterator[None]:
    """Its requests share the engine's batches with those of the gates."""
    done, headers = threading.Event(), {"Authorization": f"Bearer {KEY}"}

    def ask() -> None:
        while not done.wait(0.05):
            body = {"prompt": f"{random.random()} " * random.randint(1, 4), "max_tokens": 8}
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}/v1/completions",
                json.dumps(body).encode(),
                headers | {"Content-Type": "application/json"},
            )
            # Nothing answers while the one host restarts, and llama.cpp stops once this has gone.
            with suppress(OSError), urllib.request.urlopen(request, timeout=5) as reply:
                reply.read()

    (client := threading.Thread(target=ask)).start()
    try:
        yield
    finally:
        done.set()
        client.join()


def proof_of(controller: Controller) -> dict[str, Any]:
    home = Path(controller.env["XDG_DATA_HOME"], "inferfleet/services/llm")
    key = json.loads((home / "state.json").read_text())["proof"]
    return dict(json.loads((home / "proofs" / key / "proof.json").read_text()))


def count_alarms(engine: str, rollouts: int, is_busy: bool) -> int:
    service, alarms, warnings, replies = service_of(engine, is_busy), 0, 0, 0
    flaws = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        controller = Controller(Path(folder), ["@local"])
        controller.env["KEY"] = KEY
        write_questions(controller.folder)
        try:
            # The first is the install.
            for number in range(rollouts + 1):
                env = service.get("env", {}) | {"ROLLOUT": number}
                controller.write_services(llm=service | {"env": env, "port": controller.port})
                with a_client(controller.port) if is_busy else nullcontext():
                    serving = controller.start(controller.playbook_argv("serve", "-y"))
                    output = "".join(serving.communicate())
                if serving.returncode:
                    alarms += 1
                    print(output, flush=True)
                    continue
                warnings += any(warning in output for warning in DOUBTS)
                proof = proof_of(controller)
                seen, quality = proof["under_load"], proof["quality"]
                replies += seen["replies"]
                flaws += Counter(seen["flaws"])
                drift = quality.get("drift", {}).get("value", 0)
                right = quality.get("questions", {}).get("outcomes", "").count("1")
                found = (
                    f"{seen['replies']} replies, {seen['flaws']}, drift {drift:.2g}, {right} right"
                )
                print(f"{engine} {number}: {found}", flush=True)
        finally:
            controller.pyinfra("remove", "-y")
    print(f"{engine}: {alarms} failed and {warnings} warned. Of {replies} replies: {dict(flaws)}")
    return alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=FLEETS)
    parser.add_argument("--rollouts", type=int, default=20)
    text = "with a client's requests, and with questions and drift as gates"
    parser.add_argument("--busy", action="store_true", help=text)
    options = parser.parse_args()
    count = partial(count_alarms, rollouts=options.rollouts, is_busy=options.busy)
    with ThreadPoolExecutor() as pool:
        alarms = sum(pool.map(count, options.engines))
    raise SystemExit(bool(alarms))


if __name__ == "__main__":
    main()
