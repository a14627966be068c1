# SGLang from its image, with a replica on each card of one host. The flags are those of SGLang's
# cookbook for this model on an H200.
version: 1

groups:
  pool:
    hosts: [gpu01]
    accelerator: {kind: nvidia, model: h200, count: 8}

services:
  chat:
    group: pool
    engine: sglang
    runtime: {image: "docker.io/lmsysorg/sglang:v1.0.1"}
    model: Qwen/Qwen3.8-27B-FP8
    replicas: fill
    workload: {input_tokens: 1024, output_tokens: 256, concurrency: 64}
    args:                           # SGLang's own flags
      trust-remote-code: true
      kv-cache-dtype: fp8_e4m3
      mem-fraction-static: 0.85
      attention-backend: flashinfer
      chunked-prefill-size: 32768
      max-prefill-tokens: 32768
      mamba-radix-cache-strategy: extra_buffer
      mamba-ssm-dtype: float32
      reasoning-parser: qwen3
      tool-call-parser: qwen3_coder
    checks: [{prompt: "The capital of France is", contains: Paris}]
