# DeepSeek-R1 on vLLM, with each replica over two hosts of eight H100s. A fifth host is the spare.
version: 1

groups:
  pool:
    hosts: ["gpu[01-05]"]           # gpu01 and gpu03 are the heads
    accelerator: {kind: nvidia, model: h100, count: 8}
    network: 10.0.0.0/24            # where the hosts of a replica talk

services:
  deepseek:
    group: pool
    engine: vllm
    runtime: {packages: [vllm==0.35.0], python: "3.12"}
    model: /models/DeepSeek-R1      # on every host; or deepseek-ai/DeepSeek-R1
    served_name: deepseek-r1
    hosts_per_replica: 2            # each layer on the eight cards of one host, in two stages
    # With RDMA between the hosts, tensor_parallel: 16 splits each layer over both.
    workload: {input_tokens: 1024, output_tokens: 256, concurrency: 32}
    args:
      enable-expert-parallel: true
      reasoning-parser: deepseek_r1
      max-model-len: 32768
    checks: [{prompt: "The capital of France is", contains: Paris}]
