# Llama-2-70B on TGI 3.3 for Gaudi, which takes other flags and variables than the fork did.
version: 1

groups:
  pool:
    hosts: ["gaudi[01-02]"]
    accelerator: {kind: gaudi, model: gaudi2, count: 8}

services:
  llama:
    group: pool
    engine: tgi
    runtime: {path: /opt/engines, version: 3.3.5}
    model: /models/Llama-2-70b-chat-hf
    port: 8080
    quantization: fp8               # from 3.3.3 this needs no measurements
    workload: {input_tokens: 1024, output_tokens: 1024, concurrency: 128}
    checks: [{prompt: "The capital of France is", contains: Paris}]
