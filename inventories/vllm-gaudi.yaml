# vLLM with its Gaudi plug-in: four replicas to a host, on the module pairs 0-1, 2-3, 4-5 and 6-7.
version: 1

groups:
  pool:
    hosts: ["gaudi[01-02]"]
    accelerator: {kind: gaudi, model: gaudi3, count: 8}

services:
  chat:
    group: pool
    engine: vllm
    runtime: {path: /opt/vllm, version: 0.26.0}
    model: /models/Llama-3.1-8B-Instruct
    served_name: llama
    replicas: 4
    # Every shape up to these is compiled at the first start, and kept for later ones.
    workload: {input_tokens: 2048, output_tokens: 512, concurrency: 64}
    checks: [{prompt: "The capital of France is", contains: Paris}]
    rollout: {ready_timeout: 5400}
