# DeepSeek-V3 on SGLang, as one replica across two hosts. This is SGLang's own launch for two hosts
# of eight H100 or H20 cards. It wants InfiniBand or RoCE between them.
version: 1

groups:
  pool:
    hosts: ["gpu[01-02]"]           # the first is the head, and has the API
    accelerator: {kind: nvidia, model: h100, count: 8}
    network: 10.0.0.0/24            # on which the hosts reach each other

services:
  deepseek:
    group: pool
    engine: sglang
    runtime: {image: "docker.io/lmsysorg/sglang:v1.0.1"}
    model: deepseek-ai/DeepSeek-V3
    hosts_per_replica: 2
    tensor_parallel: 16             # without this, a pipeline with a stage on each host
    workload: {input_tokens: 1024, output_tokens: 256, concurrency: 64}
    args:
      trust-remote-code: true       # for more throughput, try attn-dp-size: 2 and ep-size: 16
    checks: [{prompt: "The capital of France is", contains: Paris}]
    rollout: {ready_timeout: 3600}  # 690 GB of weights, and kernels to compile
