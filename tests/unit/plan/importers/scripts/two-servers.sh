#!/bin/bash
start() {
    local cards=$1 port=$2
    shift 2
    CUDA_VISIBLE_DEVICES=$cards nohup python3 -m vllm.entrypoints.openai.api_server \
        --host 0.0.0.0 --port "$port" --model /models/m --enforce-eager "$@" >"$port.log" 2>&1 &
}

chat=(--tensor-parallel-size=2 --gpu-memory-utilization 0.85 --trust-remote-code)
chat+=(--max-num-seqs=64 --kv-cache-dtype fp8 --max-num-batched-tokens 4096 --max-model-len 8192)
for feature in chunked-prefill prefix-caching; do
    chat+=("--enable-$feature")
done

start 0,1 9000 "${chat[@]}" --disable-custom-all-reduce --disable-sliding-window
start 2 8000 --task embedding --disable-log-requests
