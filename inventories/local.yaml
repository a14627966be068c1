# A small chat model on this machine's CPU. Needs no root, GPU or SSH.
version: 1

groups:
  here:
    hosts: ["@local"]
    accelerator: {kind: cpu}

services:
  smol:
    group: here
    engine: llamacpp
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    port: 8188
    workload: {input_tokens: 64, output_tokens: 32, concurrency: 4}
    checks:
      - {prompt: "What is the capital of France?", chat: true, contains: Paris}
