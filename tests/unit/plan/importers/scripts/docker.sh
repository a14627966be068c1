#!/bin/sh
: "${GPUS:=4}"
docker rm -f llm 2>/dev/null || true
docker run -d --name llm --gpus all --ipc=host -p 8000:8000 -v /models:/models:ro \
    vllm/vllm-openai:v0.6.6 \
    --model /models/m --trust-remote-code --tensor-parallel-size="$GPUS" \
    --gpu-memory-utilization 0.92 --max-num-seqs=256 --kv-cache-dtype auto
