"""Measures one real vLLM with our client and with `vllm bench serve`, in turns.

Run it from the project's folder: python -m benchmarks.agreement. It needs what make test-vllm does.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.clients import ENV, PackageChanges, ours, vllm_bench
from benchmarks.engine import serving

TOLERANCE = 0.05
FIGURES = ("output_throughput", "median_ttft_ms", "mean_ttft_ms", "median_tpot_ms", "mean_tpot_ms")
WORKLOAD = {"input_tokens": 64, "output_tokens": 32, "concurrency": 4}
# Streams, and the requests of a run.
LOADS = ((1, 10), (4, 24))


def summary(argv: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(argv, cwd=folder, env=ENV, capture_output=True, check=True)
        saved = Path(folder, "out.json")
        found: dict[str, Any] = json.loads(saved.read_bytes() if saved.exists() else done.stdout)
    if found["failed"]:
        raise SystemExit(f"requests of {argv[0]} failed")
    return found


def agrees(key: str, own: list[float], theirs: list[float]) -> bool:
    mean, reference = statistics.fmean(own), statistics.fmean(theirs)
    spread, off = (max(theirs) - min(theirs)) / reference, mean / reference - 1
    print(f"  {key:20}{mean:12.2f}{reference:12.2f}{off:+12.1%}{spread:14.1%}", flush=True)
    return abs(off) <= max(TOLERANCE, spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, verdicts = parser.parse_args().runs, []
    with serving(served_name="smol", workload=WORKLOAD) as controller:
        url = f"http://127.0.0.1:{controller.port}"
        lengths = WORKLOAD["input_tokens"], WORKLOAD["output_tokens"]
        for streams, requests in LOADS:
            # With one seed, its later runs would measure the prefix cache.
            seeds = range(streams * runs, (streams + 1) * runs)
            orders = [
                PackageChanges(url, "smol", *lengths, streams, requests, seed) for seed in seeds
            ]
            pairs = [(summary(ours(order)), summary(vllm_bench(order))) for order in orders]
            print(
                f"{f'{streams} at a time':22}{'ours':>12}{'theirs':>12}{'off by':>12}  their spread"
            )
            for key in FIGURES:
                own, theirs = ([pair[side][key] for pair in pairs] for side in (0, 1))
                verdicts.append(agrees(key, own, theirs))
    if not all(verdicts):
        raise SystemExit(f"the target is {TOLERANCE:.0%}, or their own spread if that is wider")


if __name__ == "__main__":
    main()
