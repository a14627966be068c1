# Llama-2-70B on TGI's Gaudi fork, as Intel ran it in MLPerf Inference 4.0. Batch buckets, padding
# and token budgets follow from the workload, its scenario and the quantization.
version: 1

groups:
  offline: {hosts: [gaudi01], accelerator: {kind: gaudi, model: gaudi2, count: 8}}
  server: {hosts: [gaudi02], accelerator: {kind: gaudi, model: gaudi2, count: 8}}

services:
  offline: &llama
    group: offline
    engine: tgi
    runtime: {path: /opt/engines, version: 1.2.1}
    model: /models/Llama-2-70b-chat-hf
    port: 8080
    workload: {input_tokens: 1024, output_tokens: 1024, concurrency: 128, scenario: offline}
    env:
      SKIP_TOKENIZER_IN_TGI: "true"   # prompts and answers are token ids
    # "The capital of France is", and " Paris".
    checks: [{prompt: "1, 450, 7483, 310, 3444, 338", contains: "3681"}]
    # For FP8, ship the folder of measurements, taken on eight cards of the same generation,
    # and raise the concurrency to 1024 (offline) or 768 (server):
    #   quantization: fp8
    #   files: [hqt]
    # with this under env:
    #   QUANT_CONFIG: hqt/llama2-70b-8x/config_meas_maxabs_quant_MAXABS_HW.json

  server:
    <<: *llama
    group: server
    # The scenario shapes the server's batches, and has bench look for the highest rate.
    workload: {input_tokens: 1024, output_tokens: 1024, concurrency: 128, scenario: server}
