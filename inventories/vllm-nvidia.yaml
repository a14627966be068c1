# Two vLLM services on the same hosts, each on cards of its own: a chat model and embeddings.
version: 1

groups:
  pool:
    hosts: ["gpu[01-04]"]
    accelerator: {kind: nvidia, model: h100, count: 8}

services:
  chat:
    group: pool
    engine: vllm
    runtime: {path: /opt/vllm}      # its version is read off the host, and the flags follow it
    model: /models/Llama-3.1-8B-Instruct
    served_name: llama
    replicas: 3                     # they share the seven cards that are left: two each
    workload: {input_tokens: 1024, output_tokens: 256, concurrency: 64}
    args:                           # vLLM's own flags
      max-model-len: 32768
      kv-cache-dtype: fp8
      enable-prefix-caching: false
    checks: [{prompt: "The capital of France is", contains: Paris}]

  search:
    group: pool
    engine: vllm
    runtime: {path: /opt/vllm}
    model: sentence-transformers/all-MiniLM-L6-v2
    task: embed
    port: 8100
    tensor_parallel: 1
    checks: [{prompt: A cat sleeps., near: A kitten naps., far: Interest rates rose.}]
