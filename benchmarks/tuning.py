"""Tunes real vLLM from a poor start: one request at a time, and prompts in small pieces.

Run it from the project's folder: python -m benchmarks.tuning. It needs what make test-vllm does.
"""

from benchmarks.engine import serving

POOR = {"max-num-seqs": 1, "max-num-batched-tokens": 16}
CHOICES = {"max-num-seqs": [1, 4, 8], "max-num-batched-tokens": [4, 16, 512]}
WORKLOAD = {"input_tokens": 32, "output_tokens": 16, "concurrency": 8, "requests": 16}


def main() -> None:
    tune = {"args": CHOICES, "take_hosts": True}
    with serving(args=POOR, workload=WORKLOAD, tune=tune) as controller:
        tuning = controller.start(controller.playbook_argv("tune", "-y"))
        print(controller.finish(tuning, timeout=3600).stdout)
        if not controller.record()["tuning"][0]["lines"]:
            raise SystemExit("no better settings were found")


if __name__ == "__main__":
    main()
