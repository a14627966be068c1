# FastDeploy's offline API on Gaudi: inferfleet batch inventories/ernie-batch-gaudi.yaml
version: 1

groups:
  pool:
    hosts: ["gaudi[01-04]"]
    accelerator: {kind: gaudi, model: gaudi2, count: 8}

services:
  ernie:
    group: pool
    engine: fastdeploy
    runtime: {path: /opt/engines}
    model: /models/ERNIE-4.5-21B-A3B-Paddle
    replicas: 8
    workload: {input_tokens: 1024, output_tokens: 128, concurrency: 128}
    batch:
      prompts: 4096                 # synthetic, of the workload's length; or input: prompts.jsonl
      stop_service: false           # true stops what serves on the cards, and brings it back
