# ERNIE-4.5 on FastDeploy with MTP speculative decoding. Results carry the acceptance rate.
version: 1

groups:
  pool:
    hosts: ["gpu[01-02]"]
    accelerator: {kind: nvidia, model: h100, count: 8}

services:
  ernie:
    group: pool
    engine: fastdeploy
    runtime: {path: /opt/engines, version: 2.4.0}
    model: /models/ERNIE-4.5-21B-A3B-Paddle
    port: 8188
    replicas: 2                     # four cards each: this model's 20 heads do not split over 8
    workload: {input_tokens: 1024, output_tokens: 512, concurrency: 64}
    args:
      max-model-len: 32768
      # The draft is the model's mtp folder. The target runs under CUDA graphs in one shared
      # memory pool, and the draft does not; graph-optimization-config can say otherwise.
      speculative-config: {method: mtp, num_speculative_tokens: 1}
    request: {reasoning_max_tokens: 32}   # for the checks, the warm-up and the benchmark
    checks: [{prompt: "What is the capital of France?", contains: Paris, max_tokens: 128}]
