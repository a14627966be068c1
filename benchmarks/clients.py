"""The command line by which each load client sends the same closed loop."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support import vllm_build
from tests.support.controller import BIN, MODEL

HOME = Path("/var/tmp/inferfleet-peers")
# For every client: nothing is reported to its makers, and vLLM does not look for a card.
ENV = {**os.environ, "VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class PackageChanges:
    url: str
    model: str
    input_tokens: int
    output_tokens: int
    concurrency: int
    requests: int
    seed: int = 0


def ours(order: PackageChanges) -> list[str]:
    options = (
        f"load {order.url} --model {order.model} --api completions --json --out out "
        f"--input-tokens {order.input_tokens} --output-tokens {order.output_tokens} "
        f"--concurrency {order.concurrency} --requests {order.requests}"
    )
    return [str(BIN / "inferfleet"), *options.split()]


def vllm_bench(order: PackageChanges) -> list[str]:
    options = (
        f"bench serve --backend openai --base-url {order.url} --model {order.model} "
        f"--tokenizer {MODEL} --dataset-name random --seed {order.seed} --temperature 0 "
        f"--random-input-len {order.input_tokens} --random-output-len {order.output_tokens} "
        f"--max-concurrency {order.concurrency} --num-prompts {order.requests} --ignore-eos "
        "--disable-tqdm --save-result --result-filename out.json"
    )
    return [str(vllm_build.environment(vllm_build.SERVING) / "bin/vllm"), *options.split()]


def guidellm(order: PackageChanges) -> list[str]:
    lengths = f"prompt_tokens={order.input_tokens},output_tokens={order.output_tokens}"
    options = (
        f"run --backend kind=openai_http,target={order.url},model={order.model},"
        f"request_format=/v1/completions --tokenizer kind=hf_auto,model={MODEL} "
        f"--data kind=synthetic_text,{lengths} "
        f"--profile kind=concurrent,streams={order.concurrency} "
        f"--constraint kind=max_requests,count={order.requests} "
        "--output kind=json,path=out.json --disable-progress"
    )
    return [installed("guidellm", "0.8.1", vllm_build.TORCH), *options.split()]


def aiperf(order: PackageChanges) -> list[str]:
    options = (
        f"profile --url {order.url} --model {order.model} --tokenizer {MODEL} --streaming "
        f"--endpoint-type completions --isl {order.input_tokens} --osl {order.output_tokens} "
        f"--concurrency {order.concurrency} --request-count {order.requests} --artifact-dir out "
        "--use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none"
    )
    return [installed("aiperf", "0.13.0"), *options.split()]


CLIENTS: dict[str, Callable[[PackageChanges], list[str]]] = {
    "inferfleet": ours,
    "vllm bench serve": vllm_bench,
    "guidellm": guidellm,
    "aiperf": aiperf,
}


def installed(name: str, version: str, *others: str) -> str:
    folder = HOME / f"{name}-{version}"
    if not (folder / "built").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        install = [f"{folder}/bin/pip", "install", "--quiet", "--quiet", f"{name}=={version}"]
        subprocess.run([*install, *others], check=True)
        (folder / "built").touch()
    return str(folder / "bin" / name)
