# vLLM on this machine's CPU. `serve` serves the model; `batch` runs prompts through it offline.
version: 1

groups:
  here:
    hosts: ["@local"]

services:
  smol:
    group: here
    engine: vllm
    runtime: {path: /opt/vllm}      # a virtual environment with a CPU build of vLLM
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    workload: {input_tokens: 32, output_tokens: 16, concurrency: 4}
    args: {dtype: float32, enforce-eager: true, max-model-len: 1024, kv-cache-memory-bytes: 512M}
    env: {TORCHDYNAMO_DISABLE: 1}   # starts sooner
    checks: [{prompt: "The capital of France is", contains: Paris}]
    batch: {prompts: 16, stop_service: true}   # or input: prompts.jsonl
