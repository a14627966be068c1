"""How far LoadGen's figures are from ours, against the scripted engine.

Run it from the project's folder: python -m benchmarks.loadgen. Each scenario is run under LoadGen,
where both count the same requests, and then by our client alone.
"""

import tempfile
from typing import Any

from tests.support.commands import invoke
from tests.support.scripted import scripted

ENGINE = ("--first-token", 0.1, "--per-token", 0.02)
LOADS = {"offline": "--concurrency 32", "server": "--rate 40"}
SECONDS, MOST = 30, 0.03
FIGURES = (
    *("request_throughput", "output_throughput"),
    *("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_tpot_ms"),
)


def measure(url: str, options: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return invoke(
            "load", url, *f"{options} --output-tokens 40 --json".split(), "--out", folder
        ).json


def main() -> None:
    print(f"{'':28}{'LoadGen':>10}{'ours':>10}{'':>8}{'ours alone':>12}")
    misses = 0
    with scripted(*ENGINE) as url:
        for scenario, load in LOADS.items():
            ours = measure(url, f"{load} --loadgen {scenario} --seconds {SECONDS}")
            alone = measure(url, f"{load} --requests {ours['num_prompts']}")
            theirs = ours["loadgen"]
            print(f"{scenario}: {theirs['result']}, {ours['num_prompts']} requests")
            misses += not theirs["valid"]
            for key in filter(theirs.__contains__, FIGURES):
                gap, other_gap = (theirs[key] / one[key] - 1 for one in (ours, alone))
                same = f"{theirs[key]:10.2f}{ours[key]:10.2f}{gap:+8.2%}"
                print(f"  {key:26}{same}{alone[key]:12.2f}{other_gap:+8.2%}")
                misses += abs(gap) > MOST
    if misses:
        raise SystemExit(f"the target is VALID, and {MOST:.0%} for the same requests")


if __name__ == "__main__":
    main()
