# Llama-2-70B on TGI: two replicas to a host, each sharded over four cards, on 8080 and 8081.
version: 1

groups:
  pool:
    hosts: ["gpu[01-02]"]
    accelerator: {kind: nvidia, model: h100, count: 8}

services:
  llama:
    group: pool
    engine: tgi
    runtime: {path: /opt/engines, version: 3.3.7}   # a folder with bin/text-generation-launcher
    model: /models/Llama-2-70b-chat-hf
    port: 8080
    replicas: 2
    workload: {concurrency: 64}     # lengths here would also become TGI's limits
    checks: [{prompt: "The capital of France is", contains: Paris}]
