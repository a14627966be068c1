#!/bin/bash
set -euo pipefail

site=/usr/local/lib/python3.10/dist-packages
export GC_KERNEL_PATH=/usr/lib/habanalabs/libtpc_kernels.so
export GC_KERNEL_PATH=$site/paddle_custom_device/intel_hpu/libcustom_tpc_perf_lib.so:$GC_KERNEL_PATH
export INTEL_HPU_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 HPU_VISIBLE_DEVICES=0
export PADDLE_DISTRI_BACKEND=xccl PADDLE_XCCL_BACKEND=intel_hpu
export HABANA_PROFILE=0 FLAGS_intel_hpu_recipe_cache_num=20480

first_port=8001
rm -rf log
ENABLE_V1_KVCACHE_SCHEDULER=1 FD_ENC_DEC_BLOCK_NUM=8 FD_ATTENTION_BACKEND=HPU_ATTN \
HPU_PERF_BREAKDOWN_SYNC_MODE=1 HPU_WARMUP_BUCKET=1 HPU_WARMUP_MODEL_LEN=4096 \
python -m fastdeploy.entrypoints.openai.api_server \
    --model "${1:-/models/ERNIE-4.5-21B-A3B-Paddle}" --port 8188 \
    --metrics-port $first_port --engine-worker-queue-port $((first_port + 1)) \
    --cache-queue-port $((first_port + 2)) \
    --tensor-parallel-size 1 --max-model-len $((32 * 1024)) --max-num-seqs 128 \
    --block-size 128 --num-gpu-blocks-override 3100 --kv-cache-ratio 0.991 \
    --no-enable-prefix-caching --graph-optimization-config '{"use_cudagraph":false}' 2>&1 | tee out
