# From a bare OS to vLLM, in two ways. Run `inferfleet lock` on it, and keep both files in git.
version: 1

x-cards: &cards {kind: nvidia, model: h100, count: 8, driver: 580.95.05}

groups:
  plain: {hosts: ["gpu[01-02]"], accelerator: *cards}
  boxed: {hosts: ["gpu[03-04]"], accelerator: *cards}

services:
  from-wheels: &qwen
    group: plain
    engine: vllm
    runtime: {packages: [vllm==0.30.0], python: "3.12"}
    model: Qwen/Qwen2.5-7B-Instruct
    replicas: 8
    checks: [{prompt: "The capital of France is", contains: Paris}]

  from-image:
    <<: *qwen
    group: boxed
    runtime: {image: "vllm/vllm-openai:v0.30.0", version: 0.30.0}
