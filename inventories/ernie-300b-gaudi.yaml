# ERNIE-4.5 300B on FastDeploy, across the eight cards of a Gaudi 2 host.
version: 1

groups:
  pool:
    hosts: ["gaudi[01-02]"]
    accelerator: {kind: gaudi, model: gaudi2, count: 8}

services:
  ernie:
    group: pool
    engine: fastdeploy
    runtime: {path: /opt/engines}   # a virtual environment with Paddle and FastDeploy for Gaudi
    model: /models/ERNIE-4.5-300B-A47B-Paddle
    port: 8188
    tensor_parallel: 8
    workload: {input_tokens: 2048, output_tokens: 1024, concurrency: 128}
    args: {max-model-len: 32768}
    checks: [{prompt: "The capital of France is", contains: Paris}]
    rollout: {ready_timeout: 7200}  # the first start compiles every shape; later ones reuse them
