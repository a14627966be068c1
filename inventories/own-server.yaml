# Any OpenAI-compatible server that is already on the hosts: here, `transformers serve`.
version: 1

groups:
  pool:
    hosts: [node01]
    accelerator: {kind: cpu}

services:
  chat:
    group: pool
    engine: command
    runtime: {path: /opt/venvs/transformers}    # its bin leads PATH
    model: HuggingFaceTB/SmolLM2-135M-Instruct  # downloaded here, and sent to the hosts
    command: [transformers, serve, "{model}", --host, "{bind}", --port, "{port}"]
    args: {device: cpu, dtype: float32}
    env: {HF_HUB_OFFLINE: 1}
    workload: {input_tokens: 64, output_tokens: 16, concurrency: 1}
    checks:
      - {prompt: "What is the capital of France?", chat: true, contains: Paris}
