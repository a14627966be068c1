"""How far our client's medians are from the truth, against a server of known timing.

Run it from the project's folder: python -m benchmarks.accuracy. The server's own delays count
against the client.
"""

import tempfile

from tests.support import timed_server
from tests.support.commands import invoke

FIRST_MS, GAP_MS, TOKENS = 100, 20, 50
TRUTH = {"ttft": FIRST_MS, "tpot": GAP_MS, "itl": GAP_MS, "e2el": FIRST_MS + GAP_MS * (TOKENS - 1)}
LOADS = ("--concurrency 1 --requests 10", "--rate 10 --requests 100", "--rate 100 --requests 1000")
MOST_MS, MOST_SHARE = 2, 0.02


def main() -> None:
    print(f"{'ms too long':30}" + "".join(f"{name:>8}" for name in TRUTH))
    misses = 0
    with timed_server.running(first=FIRST_MS / 1000, gap=GAP_MS / 1000) as server:
        for load in LOADS:
            with tempfile.TemporaryDirectory() as folder:
                options = f"--api chat --output-tokens {TOKENS} {load} --json --out {folder}"
                summary = invoke("load", server.url, *options.split()).json
            errors = {name: summary[f"median_{name}_ms"] - ms for name, ms in TRUTH.items()}
            print(f"{load:30}" + "".join(f"{error:+8.2f}" for error in errors.values()))
            misses += sum(abs(errors[n]) > max(MOST_MS, MOST_SHARE * ms) for n, ms in TRUTH.items())
            misses += summary["total_output_tokens"] != TOKENS * summary["num_prompts"]
    if misses:
        raise SystemExit(f"the target is {MOST_MS} ms or {MOST_SHARE:.0%}, and exact counts")


if __name__ == "__main__":
    main()
