"""Tunes real vLLM from a poor start: it serves one request at a time.

Run it from the project's folder: python -m benchmarks.tuning. It needs what make test-vllm does.
"""

from benchmarks.engine import serving

POOR = {"max-num-seqs": 1}
# One of them is to be dropped.
CHOICES = {"max-num-seqs": [0, 1, 2, 4]}
WORKLOAD = {"input_tokens": 32, "output_tokens": 16, "concurrency": 4, "requests": 8}


def main() -> None:
    tune = {"args": CHOICES, "take_hosts": True}
    with serving(args=POOR, workload=WORKLOAD, tune=tune) as controller:
        tuning = controller.start(controller.playbook_argv("tune", "-y"))
        print(controller.finish(tuning, timeout=3600).stdout)
        if not controller.record()["tuning"][0]["lines"]:
            raise SystemExit("no better settings were found")


if __name__ == "__main__":
    main()
